"""Comparing and timing one module, with the swaps inside it, on the calls that it really got."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastmc.adapters.candidates import Candidate, applied
from fastmc.adapters.comparison import gradients_differ, values_differ, values_in, without_padding
from fastmc.adapters.noise import Calm
from fastmc.adapters.probe import describe
from fastmc.adapters.recording import Call, tensors_in
from fastmc.adapters.state import SavedState, kept_random_state
from fastmc.adapters.timing import Seconds, clock, race


class Timing(NamedTuple):
    speedup: float
    before: float  # seconds in one run of the example, which may leave out the backward pass that `speedup` counts
    after: float


class _Run(NamedTuple):
    output: Any
    gradients: Sequence[Tensor | None]
    seconds: Seconds  # forward and backward


class _Replay:
    def __init__(
        self, call: Call, group: list[Candidate], state: SavedState, devices: Collection[torch.device]
    ) -> None:
        self.call, self.group, self.state, self.devices = call, group, state, devices
        self.upstream: dict[int, Tensor] = {}  # the gradient for each output
        call.prepare()
        kept = group[0].swaps[0].adapter.kept_positions(call.module, call.args, call.options)
        self.masks = [] if kept is None else [kept]

    def difference(self) -> str | None:
        tolerance = self.call.tolerance
        for calm in Calm:
            try:
                old = self._run([], calm, backward=True)
            except Exception as error:
                return f"it cannot be run apart from its caller ({describe(error)})"
            expected = values_in(old.output)
            try:
                new = self._run(self.group, calm, backward=True)
            except Exception as error:
                return f"on the example's inputs the swap raises {describe(error)}"
            if found := values_differ(expected, values_in(new.output), self.masks, tolerance):
                difference = f"on the example's inputs its outputs {found}"
            elif found := gradients_differ(old.gradients, new.gradients, tolerance):
                difference = f"on the example's inputs its gradients {found}"
            else:
                return None
        return difference

    def seconds(self, group: list[Candidate]) -> Seconds:
        # A module in training mode will be differentiated, even if the example stops short of that.
        return self._run(group, Calm.NONE, backward=self.call.is_training or bool(self.call.differentiated)).seconds

    def _run(self, group: list[Candidate], calm: Calm, *, backward: bool) -> _Run:
        call = self.call
        self.state.restore()
        call.prepare()
        with calm.applied([call.module]), applied(group), kept_random_state(self.devices), call.gradient_mode():
            start = clock(self.devices)
            output = call.forward()
            forward_seconds = clock(self.devices) - start
            outputs = {index: y for index, y in enumerate(tensors_in(output)) if backward and y.grad_fn is not None}
            outputs = {index: y for index, y in outputs.items() if index in (call.differentiated or outputs)}
            if not outputs:
                return _Run(output, (), (forward_seconds, 0.0))
            upstream = [self._upstream(index, y) for index, y in outputs.items()]
            start = clock(self.devices)
            gradients = torch.autograd.grad(list(outputs.values()), call.leaves, upstream, allow_unused=True)
            return _Run(output, gradients, (forward_seconds, clock(self.devices) - start))

    def _upstream(self, index: int, output: Tensor) -> Tensor:
        if index not in self.upstream:
            values = torch.randn(output.shape, generator=torch.Generator().manual_seed(index), device="cpu")
            self.upstream[index] = without_padding(values.to(output), self.masks)
        return self.upstream[index]


def measure(group: list[Candidate], calls: Collection[Call], devices: Collection[torch.device]) -> Timing | str:
    """The times of `calls` before and after the swaps in `group`, or how the results differ.

    The first of `group` is the module that got the calls, and the others lie inside it.
    """
    state = SavedState(group[0].module)
    try:
        for call in calls:
            if difference := _Replay(call, group, state, devices).difference():
                return difference
        whole, in_example = [0.0, 0.0], [0.0, 0.0]
        for call in calls:
            replay = _Replay(call, group, state, devices)
            for version, (forward, backward) in enumerate(
                race(partial(replay.seconds, []), partial(replay.seconds, group))
            ):
                whole[version] += call.count * (forward + backward)
                in_example[version] += call.count * (forward + backward * bool(call.differentiated))
        return Timing(whole[0] / whole[1], *in_example)
    finally:
        state.restore()
