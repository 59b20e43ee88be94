"""Messages and progress bars. They go to standard error, and under `torchrun` only the first process shows them."""

import os
import sys
import unicodedata

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn


def printable(text: str) -> str:
    """Put a user's text on one line, and escape control characters and surrogates, which are unsafe to print."""
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs") else c for c in " ".join(text.split()))


def _first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    if _first_process():
        print(printable(message), file=sys.stderr, flush=True)


def progress_bar(wanted: bool = True) -> Progress:
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    shown = wanted and console.is_terminal and _first_process()
    return Progress(*columns, console=console, transient=True, disable=not shown)
