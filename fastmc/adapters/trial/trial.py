"""The trial, which decides which swaps `patch(model, example=...)` accepts.

A swap must first be correct and no slower on its module's recorded calls (`replay.py`). Then the whole example must
still give the same result, and not be clearly slower (`example.py`).

A module is tried together with the candidates inside it, because its swap may depend on theirs, and because its own
code may never call them. The inner candidates are tried by themselves only if the outer one is rejected.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch.nn import Module, RNNBase, RNNCellBase

from fastmc.adapters.candidates import Candidate
from fastmc.adapters.trial.example import Example
from fastmc.adapters.trial.recording import RecordedCall, tensors_in
from fastmc.adapters.trial.replay import Timing, measure
from fastmc.runtime import noise
from fastmc.runtime.timing import fastest

_CLEARLY_SLOWER = 1.15  # A smaller ratio between two times of the whole example may be only noise.
_MANY_STEPS = 16


class Verdict(NamedTuple):
    step_seconds: tuple[float, float]  # The time of one run of the example, before and after the swaps.
    is_repeatable: bool
    doubt: str | None  # Why the timings should not be trusted.


class _Group(NamedTuple):
    members: list[Candidate]  # An outer module, followed by the candidates inside it.
    timing: Timing


def try_swaps(model: Module, function: Callable[[Any], object], candidates: Sequence[Candidate]) -> Verdict:
    """Remove from `candidates` the swaps that are wrong or slower in `function(model)`. No swap is left applied."""
    example = Example(function, model, candidates)
    try:
        with noise.watched() as conditions:
            step_seconds = _Trial(example, candidates).run()
        return Verdict(step_seconds, example.is_repeatable, conditions.doubt())
    finally:
        example.restore()


class _Trial:
    def __init__(self, example: Example, candidates: Sequence[Candidate]) -> None:
        self._example, self._calls = example, example.record()
        for candidate in candidates:
            candidate.note = candidate.note or _advice_on_steps(candidate.module, self._calls[candidate])
        self._by_id = {id(x.module): x for x in candidates}
        self._accepted: dict[Candidate, None] = {}  # This dict serves as an ordered set.
        # The example's time with no swap and with all the accepted ones, if that pair has been measured.
        self._step_seconds: tuple[float, float] | None = None

    def run(self) -> tuple[float, float]:
        """Decide on every candidate, and return the time of one run of the example before and after the swaps."""
        while undecided := [x for x in self._by_id.values() if x.swaps and x not in self._accepted]:
            inner = {member for x in undecided for member in self._members(x)[1:]}
            # Modules may contain each other in a cycle, and then none is outermost.
            outermost = [x for x in undecided if x not in inner] or undecided[:1]
            groups = list(self._faster_groups(outermost))
            self._example.restore()
            self._accept(groups)
        before, after = self._step_seconds or self._time_example([], list(self._accepted))
        return before, after if self._accepted else before

    def _time_example(self, old: list[Candidate], new: list[Candidate]) -> tuple[float, float]:
        (before,), (after,) = fastest(partial(self._example.seconds, old), partial(self._example.seconds, new))
        return before, after

    def _slowdown(self, together: list[Candidate]) -> str | None:
        """The reason to reject the new swaps in `together`, if they make the whole example clearly slower.

        A swap can slow down work outside its module's own calls, such as a second derivative.
        """
        for _ in range(2):  # A busy machine can spoil one measurement, so a slowdown must show twice.
            before, after = self._time_example(list(self._accepted), together)
            if after <= before * _CLEARLY_SLOWER:
                self._step_seconds = None if self._accepted else (before, after)
                return None
        return f"after the swap the whole example takes {after / before:.2f} times as long"

    def _members(self, candidate: Candidate) -> list[Candidate]:
        inside = (self._by_id.get(id(module)) for module in candidate.module.modules())
        return [x for x in inside if x is not None and x.swaps]

    def _faster_groups(self, candidates: list[Candidate]) -> Iterator[_Group]:
        """Yield the groups that are correct and no slower on their recorded calls, and reject the others."""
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

    def _accept(self, groups: list[_Group]) -> None:
        """Accept the groups with which the whole example still passes. Bisection finds the others in a few runs."""
        if not groups:
            return
        together = self._accepted | dict.fromkeys(x for group in groups for x in group.members)
        if not (failure := self._example.failure(list(together)) or self._slowdown(list(together))):
            for members, timing in groups:
                members[0].seconds = timing.after
                for member in members:
                    member.speedup = timing.speedup
            self._accepted = together
        elif len(groups) == 1:
            _refuse(groups[0].members, failure)
        else:
            self._accept(groups[: len(groups) // 2])
            self._accept(groups[len(groups) // 2 :])


def _advice_on_steps(module: Module, calls: Sequence[RecordedCall]) -> str | None:
    """A note for a recurrent module that the example calls in a loop, one step at a time."""
    if isinstance(module, RNNCellBase):
        count, advice = sum(call.count for call in calls), "fastmc.scan would run that loop in one call"
    elif isinstance(module, RNNBase):
        inputs = [(tensors_in((call.args, call.options))[0], call.count) for call in calls]
        count = sum(count for x, count in inputs if x.dim() == 3 and x.shape[int(module.batch_first)] == 1)
        advice = "if the steps are known beforehand, pass them in one call with `reset=`, or use fastmc.scan"
    else:
        return None
    return f"the example calls it {count} times for one step each: {advice}" if count >= _MANY_STEPS else None


def _refuse(members: list[Candidate], reason: str) -> None:
    """Reject the outer module's preferred swap. Swaps that skip padding depend on each other, so all of those go."""
    refused = [x for x in members if x.skips_padding] if members[0].skips_padding else members[:1]
    for candidate in refused:
        candidate.refuse(reason, skips_padding=candidate.swaps.pop(0).skips_padding)
