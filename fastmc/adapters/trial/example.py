"""Running the user's example repeatedly, from the same state each time, to check and time the model as a whole."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fastmc import private
from fastmc.adapters.adapter import Arguments
from fastmc.adapters.candidates import Candidate, applied
from fastmc.adapters.classes import intercepted
from fastmc.adapters.probe.noise import NoiseRemoval
from fastmc.adapters.probe.probe import describe
from fastmc.adapters.trial.comparison import FULL, gradients_differ, values_differ, values_in
from fastmc.adapters.trial.recording import RecordedCall, Recorder
from fastmc.adapters.trial.state import SavedState, Watcher, devices_of, preserved_random_state, schedulers_and_scalers
from fastmc.runtime.timing import Seconds, clock

_RETURNS_PADDING = (
    "the example's results differ in their padding, which now holds zeros. "
    "If nothing reads that padding, let the example return a loss, or only the kept positions"
)


class _Outcome(NamedTuple):
    result: list[Any]  # The values that the example returned.
    output: list[Any]  # The values that the model's last call returned.
    gradients: list[Tensor | None]
    masks: dict[Candidate, list[Tensor]]  # For each candidate that may skip padding, its calls' kept positions.


class Example:
    """The user's `function(model)`.

    After each run, this restores the model and every other object that the first run was seen to use.
    """

    def __init__(self, function: Callable[[Any], object], model: Module, candidates: Sequence[Candidate]) -> None:
        self._function, self._model, self._candidates = function, model, candidates
        self.devices = devices_of(model)
        # Weight dropout may list computed tensors among the parameters, and those have no `grad`.
        self._parameters = [x for x in model.parameters() if x.is_leaf]
        self._state = SavedState(model)
        self._history: list[RecordedCall] = []
        self._expected: dict[NoiseRemoval, _Outcome] = {}
        self.is_repeatable = True  # This holds until two runs without any swap are found to differ.

    def record(self) -> dict[Candidate, list[RecordedCall]]:
        """Run the example for the first time, and return the calls that each candidate received."""
        recorders = {candidate: Recorder(candidate.module, self._history) for candidate in self._candidates}
        thread, helpers = threading.current_thread(), schedulers_and_scalers()
        self._state.add([x for x in helpers if not hasattr(x, "optimizer")])

        def save_other_owner(owner: Any, args: Arguments, options: Any = None) -> None:
            # The example may also use a loss module, an optimizer, or a larger model that contains this one.
            if threading.current_thread() is thread and owner not in self._state:
                self._state.add(owner)
                self._state.add([args, *(x for x in helpers if getattr(x, "optimizer", None) is owner)])

        def save_inputs(forward: Callable[..., Any], args: Arguments, options: dict[str, Any]) -> Any:
            if not self._history:  # The inputs of later calls, as in decoding, are made by the example itself.
                self._state.add((args, options))
            return forward(*args, **options)

        with self._restoring(), ExitStack() as hooks:
            if private.may_have_compiled():
                hooks.enter_context(torch.compiler.set_stance("force_eager"))
            hooks.enter_context(register_module_forward_pre_hook(save_other_owner))
            hooks.enter_context(register_optimizer_step_pre_hook(save_other_owner))
            for candidate, recorder in recorders.items():
                hooks.enter_context(intercepted(candidate.module, recorder))
            hooks.enter_context(intercepted(self._model, save_inputs))
            with Watcher(self._state):
                self._function(self._model)
        return {candidate: list(recorder.calls.values()) for candidate, recorder in recorders.items()}

    def seconds(self, swapped: Sequence[Candidate]) -> Seconds:
        """The time of one run with these swaps."""
        with self._restoring(), applied(swapped):
            start = clock(self.devices)
            self._function(self._model)
            return (clock(self.devices) - start,)

    def failure(self, swapped: Sequence[Candidate]) -> str | None:
        """How the example fails or changes its result with these swaps, or None if it does neither.

        A difference may be only dropout, so the comparison is repeated with more and more randomness removed. If even
        two runs without swaps differ, the example is marked as not repeatable, and only errors count from then on.
        """
        for removal in NoiseRemoval:
            try:
                if removal not in self._expected:
                    self._expected[removal] = self._outcome([], removal)
            except Exception as error:
                if removal is NoiseRemoval.NONE:
                    raise
                return f"the example's results differ, and it does not run without its dropout ({describe(error)})"
            try:
                got = self._outcome(swapped, removal)
            except Exception as error:
                return f"after the swap the example raises {describe(error)}"
            difference = self._difference(self._expected[removal], got, swapped)
            if difference is None or not self.is_repeatable:
                return None
        self.is_repeatable = self._difference(self._expected[removal], self._outcome([], removal), []) is None
        return f"after the swap {difference}" if self.is_repeatable else None

    def restore(self) -> None:
        for call in reversed(self._history):  # In reverse, so that each object ends in its earliest recorded state.
            call.arguments.restore()
        self._state.restore()
        torch.clear_autocast_cache()

    @contextmanager
    def _restoring(self) -> Iterator[None]:
        try:
            with preserved_random_state(self.devices):
                for parameter in self._parameters:
                    parameter.grad = None
                yield
        finally:
            self.restore()

    def _outcome(self, swapped: Sequence[Candidate], removal: NoiseRemoval) -> _Outcome:
        output: list[Any] = []
        masks = {x: list[Tensor]() for x in self._candidates if not swapped and x.skips_padding}

        def record_output(forward: Callable[..., Any], args: Arguments, options: dict[str, Any]) -> Any:
            returned = forward(*args, **options)
            output[:] = values_in(returned)
            return returned

        def record_mask(candidate: Candidate, forward: Callable[..., Any], args: Arguments, options: Any) -> Any:
            if (mask := candidate.swaps[0].adapter.kept_positions(candidate.module, args, options)) is not None:
                masks[candidate].append(mask.clone())
            return forward(*args, **options)

        with self._restoring(), applied(swapped), ExitStack() as hooks:
            for candidate in masks:
                hooks.enter_context(intercepted(candidate.module, partial(record_mask, candidate)))
            hooks.enter_context(intercepted(self._model, record_output))
            with removal.applied(x.module for x in self._candidates):
                result = self._function(self._model)
            return _Outcome(values_in(result), output, [x.grad for x in self._parameters], masks)

    def _difference(self, old: _Outcome, new: _Outcome, swapped: Sequence[Candidate]) -> str | None:
        tolerance = max((call.tolerance for call in self._history), default=FULL)
        masks = [mask for x in swapped if x.skips_padding for mask in old.masks[x]]
        found = values_differ(old.result, new.result, [], tolerance)
        if found and masks and not values_differ(old.result, new.result, masks, tolerance):
            return _RETURNS_PADDING
        # A scalar result may be only rounding noise, as the sum of a layer norm's output is. So if a scalar differs,
        # or the example returns nothing, the model's output is compared instead.
        only_scalars = all(isinstance(x, Tensor) and x.dim() == 0 for x in old.result)
        if old.output and only_scalars and (found or not old.result):
            # The padding is left out only if the gradients are there to show that nothing read it.
            ignores_padding = not found and any(x is not None for x in old.gradients)
            found = values_differ(old.output, new.output, masks if ignores_padding else [], tolerance)
        if found:
            return f"the example's results {found}"
        # If the example sums a softmax, every gradient is rounding noise. So the weights' norm sets a floor too.
        weight = max((float(x.detach().norm()) for x in self._parameters if x.requires_grad), default=0.0)
        found = gradients_differ(old.gradients, new.gradients, tolerance, floor=tolerance.values * weight)
        return found and f"the example's gradients {found}"
