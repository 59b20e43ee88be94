"""Notices when a machine is too busy or too noisy for timings to mean much."""

import statistics
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

# A thread that waits for a core stalls its whole team, which can slow one contender a hundred times more than another.
_MOST_WAITING = 0.1  # of the time that passed, summed over the threads
_MOST_SPREAD = 1.5  # between the median round of a call and its fastest


@dataclass
class Conditions:
    """What `watched` saw."""

    waiting: float = 0.0
    spreads: list[float] = field(default_factory=list)  # one for each call that was timed

    def doubt(self) -> str | None:
        """Why the timings should not be trusted, or None if nothing speaks against them."""
        if self.waiting > _MOST_WAITING:
            return f"the machine was busy (threads waited for a core {min(self.waiting, 1):.0%} of the time)"
        if self.spreads and (spread := statistics.median_high(self.spreads)) > _MOST_SPREAD:
            return f"the machine was noisy (a typical round took {spread:.1f} times as long as the fastest)"
        return None


class _Watcher(threading.local):
    conditions: Conditions | None = None


_watcher = _Watcher()


@contextmanager
def watched() -> Iterator[Conditions]:
    """Watch the timings that this thread takes in a `with` block. The result is complete on leaving."""
    conditions, outer = Conditions(), _watcher.conditions
    _watcher.conditions, waited, start = conditions, _seconds_waited(), time.monotonic()
    try:
        yield conditions
    finally:
        _watcher.conditions = outer
    added = sum(seconds - waited.get(thread, 0) for thread, seconds in _seconds_waited().items())
    conditions.waiting = added / (time.monotonic() - start)


def note_rounds(seconds: Sequence[float]) -> None:
    """Tell the enclosing `watched`, if there is one, how long each round of one call took."""
    if _watcher.conditions is not None and min(seconds) > 0:
        _watcher.conditions.spreads.append(statistics.median(seconds) / min(seconds))


def _seconds_waited() -> dict[str, float]:
    """For each of this process's threads, how long Linux has kept it ready to run but off a core."""
    waited = {}
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # The thread has just ended.
            waited[path.parent.name] = int(path.read_text().split()[1]) / 1e9
    return waited
