"""The modules that `patch` could swap, and what has become of each."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from torch.nn import Module

from fastmc.adapters.adapter import Adapter
from fastmc.adapters.classes import set_class


class Swap(NamedTuple):
    adapter: Adapter
    replacement: type[Module]
    skips_padding: bool


@dataclass(eq=False)
class Candidate:
    module: Module
    swaps: list[Swap] = field(default_factory=list)  # those that nothing has spoken against, the best first
    reason: str | None = None  # why it is left alone, if no swap remains
    note: str | None = None
    speedup: float | None = None
    seconds: float | None = None  # its part in one run of the example, if it was timed by itself

    @property
    def skips_padding(self) -> bool:
        return bool(self.swaps) and self.swaps[0].skips_padding

    def refuse(self, reason: str, *, skips_padding: bool) -> None:
        if skips_padding:
            self.note = f"it cannot skip its padding: {reason}"
        if not skips_padding or self.reason is None:
            self.reason = reason

    def apply(self) -> None:
        if self.swaps:
            set_class(self.module, self.swaps[0].replacement)


@contextmanager
def applied(candidates: Iterable[Candidate]) -> Iterator[None]:
    """Swap each of `candidates` for the length of a block."""
    with ExitStack() as undo:
        for candidate in candidates:
            undo.callback(set_class, candidate.module, type(candidate.module))
            candidate.apply()
        yield
