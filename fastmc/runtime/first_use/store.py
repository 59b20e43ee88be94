"""Keeps the outcomes of trials on disk, in a folder for each card and its software, with a small file for each outcome.

Any number of processes may share it, and none waits for another. If it is missing, damaged or read-only, a trial is
simply run again.
"""

import ctypes
import fcntl
import functools
import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import torch

import fastmc
from fastmc import backends

Result = Literal["right", "wrong", "failed", "faster", "slower"]


class Outcome(NamedTuple):
    result: Result
    detail: str


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


@functools.cache
def _setting(backend: str, device: torch.device) -> str:
    """Everything besides the call that an outcome depends on."""
    driver, card = ctypes.c_int(), torch.cuda.get_device_properties(device)
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(driver))
    hardware = card.name, card.major, card.minor, card.multi_processor_count, driver.value
    return repr((hardware, torch.__version__, fastmc.__version__, backends.ON_GPU[backend].fingerprint()))


class Store:
    """The outcomes of one backend's trials on one device."""

    def __init__(self, backend: str, device: torch.device) -> None:
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self.folder = Path(cache, "fastmc", f"{backend}-{_digest(_setting(backend, device))}")

    def read(self, key: str) -> Outcome | None:
        entry = _read(self.folder / f"{_digest(key)}.json")
        return None if entry is None else entry[1]

    def write(self, key: str, subject: str, outcome: Outcome) -> None:
        """`subject` says what was tried, for `fastmc info`."""
        with suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.folder) as scratch:  # No reader may see half a file.
                (draft := Path(scratch, "draft")).write_text(json.dumps({"subject": subject, **outcome._asdict()}))
                draft.replace(self.folder / f"{_digest(key)}.json")

    def entries(self) -> list[tuple[str, Outcome]]:
        """Every subject and its outcome."""
        return sorted(filter(None, map(_read, self.folder.glob("*.json"))))

    @contextmanager
    def attempt(self, key: str) -> Iterator[int]:
        """Mark a trial as begun until the block ends, and yield how many before it never ended.

        The count is the size of a file. Only the process that holds the file's lock counts itself, so ranks that try
        one kernel at the same time do not take each other for dead. The system releases a dead process's lock.
        """
        with ExitStack() as stack:
            deaths = 0
            with suppress(OSError):
                self.folder.mkdir(parents=True, exist_ok=True)
                marks = stack.enter_context(open(self.folder / f"{_digest(key)}.attempts", "ab", buffering=0))
                fcntl.flock(marks, fcntl.LOCK_EX | fcntl.LOCK_NB)
                deaths = marks.seek(0, os.SEEK_END)
                marks.write(b".")
                stack.callback(marks.truncate, 0)
            yield deaths


def _read(path: Path) -> tuple[str, Outcome] | None:
    try:
        entry = json.loads(path.read_text())
        subject, outcome = str(entry["subject"]), Outcome(entry["result"], str(entry["detail"]))
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return (subject, outcome) if outcome.result in get_args(Result) else None
