"""Comparing and timing one module, together with the swaps inside it, by replaying its recorded calls."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastmc.adapters.candidates import Candidate, applied
from fastmc.adapters.probe.noise import NoiseRemoval
from fastmc.adapters.probe.probe import describe
from fastmc.adapters.trial.comparison import gradients_differ, values_differ, values_in, without_padding
from fastmc.adapters.trial.recording import RecordedCall, tensors_in
from fastmc.adapters.trial.state import SavedState, preserved_random_state
from fastmc.runtime.timing import Seconds, clock, fastest


class Timing(NamedTuple):
    """`before` and `after` are the module's seconds in one run of the example.

    `speedup` can differ from their ratio: in training mode it counts the backward pass even if the example runs none.
    """

    speedup: float
    before: float
    after: float


class _Run(NamedTuple):
    output: Any
    gradients: Sequence[Tensor | None]
    seconds: Seconds  # The times of the forward pass and the backward pass.


class _Replay:
    """Runs one recorded call with or without the swaps in `group`, from the same state each time."""

    def __init__(
        self, call: RecordedCall, group: list[Candidate], state: SavedState, devices: Collection[torch.device]
    ) -> None:
        self.call, self.group, self.state, self.devices = call, group, state, devices
        self.grad_outputs: dict[int, Tensor] = {}  # Both versions get the same gradient for each output.
        call.prepare()
        kept = group[0].swaps[0].adapter.kept_positions(call.module, call.args, call.options)
        self.masks = [] if kept is None else [kept]

    def difference(self) -> str | None:
        """How the swaps change the outputs or gradients, or None if they agree at some level of noise removal."""
        tolerance = self.call.tolerance
        for removal in NoiseRemoval:
            try:
                old = self._run([], removal, backward=True)
            except Exception as error:
                return f"it cannot be run apart from its caller ({describe(error)})"
            expected = values_in(old.output)
            try:
                new = self._run(self.group, removal, backward=True)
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
        # A module in training mode will be differentiated in real use, even if the example has no backward pass.
        return self._run(
            group, NoiseRemoval.NONE, backward=self.call.is_training or bool(self.call.differentiated)
        ).seconds

    def _run(self, group: list[Candidate], removal: NoiseRemoval, *, backward: bool) -> _Run:
        call = self.call
        self.state.restore()
        call.prepare()
        with removal.applied([call.module]), applied(group), preserved_random_state(self.devices), call.gradient_mode():
            start = clock(self.devices)
            output = call.forward()
            forward_seconds = clock(self.devices) - start
            outputs = {index: y for index, y in enumerate(tensors_in(output)) if backward and y.grad_fn is not None}
            outputs = {index: y for index, y in outputs.items() if index in (call.differentiated or outputs)}
            if not outputs:
                return _Run(output, (), (forward_seconds, 0.0))
            grad_outputs = [self._grad_output(index, y) for index, y in outputs.items()]
            start = clock(self.devices)
            gradients = torch.autograd.grad(list(outputs.values()), call.leaves, grad_outputs, allow_unused=True)
            return _Run(output, gradients, (forward_seconds, clock(self.devices) - start))

    def _grad_output(self, index: int, output: Tensor) -> Tensor:
        if index not in self.grad_outputs:
            values = torch.randn(output.shape, generator=torch.Generator().manual_seed(index), device="cpu")
            self.grad_outputs[index] = without_padding(values.to(output), self.masks)
        return self.grad_outputs[index]


def measure(group: list[Candidate], calls: Collection[RecordedCall], devices: Collection[torch.device]) -> Timing | str:
    """Time `calls` before and after the swaps in `group`. If the results differ, return a description of that instead.

    The first candidate in `group` is the module that received the calls, and the others are inside it.
    """
    state = SavedState(group[0].module)
    try:
        for call in calls:
            if difference := _Replay(call, group, state, devices).difference():
                return difference
        with_backward, in_example = [0.0, 0.0], [0.0, 0.0]  # Each holds the seconds before and after.
        for call in calls:
            replay = _Replay(call, group, state, devices)
            for version, (forward, backward) in enumerate(
                fastest(partial(replay.seconds, []), partial(replay.seconds, group))
            ):
                with_backward[version] += call.count * (forward + backward)
                in_example[version] += call.count * (forward + backward * bool(call.differentiated))
        before, after = with_backward
        return Timing(before / after, *in_example)
    finally:
        state.restore()
