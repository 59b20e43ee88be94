"""Which swaps `patch(model, example=...)` keeps.

A module is tried together with the candidates inside it, since it may rest on their swaps, and its own code may never
call them. Only if it is refused are they tried by themselves.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch.nn import Module

from fastmc.adapters.candidates import Candidate
from fastmc.adapters.example import Example
from fastmc.adapters.replay import Timing, measure
from fastmc.adapters.timing import race

_CLEARLY_SLOWER = 1.15  # beyond the noise in the time of a whole step


class Verdict(NamedTuple):
    step_seconds: tuple[float, float]  # before and after
    is_repeatable: bool


class _Group(NamedTuple):
    members: list[Candidate]  # a module, and then those inside it
    timing: Timing


def try_swaps(model: Module, function: Callable[[Any], object], candidates: Sequence[Candidate]) -> Verdict:
    """Take from `candidates` the swaps that are wrong or slower in `function(model)`. No swap is left applied."""
    example = Example(function, model, candidates)
    try:
        return Verdict(_Trial(example, candidates).run(), example.is_repeatable)
    finally:
        example.restore()


class _Trial:
    def __init__(self, example: Example, candidates: Sequence[Candidate]) -> None:
        self._example, self._calls = example, example.record()
        self._by_id = {id(x.module): x for x in candidates}
        self._kept: dict[Candidate, None] = {}  # a set that keeps its order
        self._step_seconds: tuple[float, float] | None = None  # without the kept swaps and with them, if known

    def run(self) -> tuple[float, float]:
        """Decide on every candidate, and return the time of a step before and after."""
        while undecided := [x for x in self._by_id.values() if x.swaps and x not in self._kept]:
            inner = {member for x in undecided for member in self._members(x)[1:]}
            outermost = [x for x in undecided if x not in inner] or undecided[:1]  # modules may hold each other
            groups = list(self._gains(outermost))
            self._example.restore()
            self._admit(groups)
        before, after = self._step_seconds or self._race([], list(self._kept))
        return before, after if self._kept else before

    def _race(self, old: list[Candidate], new: list[Candidate]) -> tuple[float, float]:
        (before,), (after,) = race(partial(self._example.seconds, old), partial(self._example.seconds, new))
        return before, after

    def _slowdown(self, together: list[Candidate]) -> str | None:
        """A swap can slow what lies outside its module's own calls, such as a second derivative."""
        for _ in range(2):  # a busy machine seldom misleads twice
            before, after = self._race(list(self._kept), together)
            if after <= before * _CLEARLY_SLOWER:
                self._step_seconds = None if self._kept else (before, after)
                return None
        return f"after the swap the whole example takes {after / before:.2f} times as long"

    def _members(self, candidate: Candidate) -> list[Candidate]:
        inside = (self._by_id.get(id(module)) for module in candidate.module.modules())
        return [x for x in inside if x is not None and x.swaps]

    def _gains(self, candidates: list[Candidate]) -> Iterator[_Group]:
        """The groups that are right and no slower by themselves. The others are refused."""
        for candidate in candidates:
            members, calls = self._members(candidate), self._calls[candidate]
            timing = measure(members, calls, self._example.devices) if calls else "the example never calls it"
            if isinstance(timing, str):
                _refuse(members, timing)
                continue
            candidate.speedup, candidate.seconds = timing.speedup, timing.before
            if timing.speedup < 1:
                _refuse(members, "the swap is slower on the example's inputs")
            else:
                yield _Group(members, timing)

    def _admit(self, groups: list[_Group]) -> None:
        """Keep the groups with which the whole example still holds. Halving finds the others in a few runs."""
        if not groups:
            return
        together = self._kept | dict.fromkeys(x for group in groups for x in group.members)
        if not (breakage := self._example.breakage(list(together)) or self._slowdown(list(together))):
            for members, timing in groups:
                members[0].seconds = timing.after
                for member in members:
                    member.speedup = timing.speedup
            self._kept = together
        elif len(groups) == 1:
            _refuse(groups[0].members, breakage)
        else:
            self._admit(groups[: len(groups) // 2])
            self._admit(groups[len(groups) // 2 :])


def _refuse(members: list[Candidate], reason: str) -> None:
    """Take away the outer module's best swap. Those that skip padding rest on each other, so they go together."""
    refused = [x for x in members if x.skips_padding] if members[0].skips_padding else members[:1]
    for candidate in refused:
        candidate.refuse(reason, skips_padding=candidate.swaps.pop(0).skips_padding)
