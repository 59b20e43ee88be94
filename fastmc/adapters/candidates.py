"""The record that `patch` maintains for each module while it decides whether to swap it."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from torch.nn import Module

from fastmc.adapters.adapter import Adapter
from fastmc.adapters.classes import set_class


class Swap(NamedTuple):
    """One way to swap a module: the adapter, and the class that the module would get."""

    adapter: Adapter
    replacement: type[Module]
    skips_padding: bool


@dataclass(eq=False)
class Candidate:
    """A module, the swaps that are still possible for it, and what the report will say about it."""

    module: Module
    swaps: list[Swap] = field(default_factory=list)  # The swaps not yet rejected, with the preferred one first.
    reason: str | None = None  # Why the module is left alone, if no swap remains.
    note: str | None = None
    speedup: float | None = None
    seconds: float | None = None  # The module's time in one run of the example, if it was timed by itself.

    @property
    def skips_padding(self) -> bool:
        return bool(self.swaps) and self.swaps[0].skips_padding

    def refuse(self, reason: str, *, skips_padding: bool) -> None:
        """Record why a swap was rejected. One that skips padding gets a note, since an ordinary swap may remain."""
        if skips_padding:
            self.note = f"it cannot skip its padding: {reason}"
        if not skips_padding or self.reason is None:
            self.reason = reason

    def apply(self) -> None:
        if self.swaps:
            set_class(self.module, self.swaps[0].replacement)


@contextmanager
def applied(candidates: Iterable[Candidate]) -> Iterator[None]:
    """Apply the preferred swap of each candidate inside a `with` block, and undo it afterwards."""
    with ExitStack() as undo:
        for candidate in candidates:
            undo.callback(set_class, candidate.module, type(candidate.module))
            candidate.apply()
        yield
