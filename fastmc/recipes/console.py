"""Messages and progress bars. They go to standard error, and under `torchrun` only the first process shows them."""

import os
import re
import sys

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

# Control characters and surrogates are unsafe to print, and XML, and so SVG, also forbids U+FFFE and U+FFFF.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Put a user's text on one line, and escape the characters that a terminal or a picture cannot take."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], " ".join(text.split()))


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
