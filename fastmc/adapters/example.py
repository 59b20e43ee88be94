"""Running the user's example many times, from the same state each time."""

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
from fastmc.adapters.comparison import FULL, gradients_differ, values_differ, values_in
from fastmc.adapters.noise import Calm
from fastmc.adapters.probe import describe
from fastmc.adapters.recording import Call, Recorder
from fastmc.adapters.state import SavedState, devices_of, kept_random_state
from fastmc.adapters.timing import Seconds, clock


class _Outcome(NamedTuple):
    result: list[Any]  # what the example returned
    output: list[Any]  # what the model last returned
    gradients: list[Tensor | None]
    masks: dict[Candidate, list[Tensor]]  # the positions that each would keep, if it skipped its padding


class Example:
    """`function(model)`. Each run leaves the model, and all else that the first was seen to use, as it was."""

    def __init__(self, function: Callable[[Any], object], model: Module, candidates: Sequence[Candidate]) -> None:
        self._function, self._model, self._candidates = function, model, candidates
        self.devices = devices_of(model)
        self._parameters = [x for x in model.parameters() if x.is_leaf]  # weight dropout may list results there too
        self._state = SavedState(model)
        self._history: list[Call] = []
        self._expected: dict[Calm, _Outcome] = {}
        self.is_repeatable = True  # until two runs without a swap are found to differ

    def record(self) -> dict[Candidate, list[Call]]:
        """The first run, which finds the calls of each candidate."""
        recorders = {candidate: Recorder(candidate.module, self._history) for candidate in self._candidates}
        thread = threading.current_thread()

        def save_outsider(owner: Any, args: Arguments, options: Any = None) -> None:
            # A loss module or an optimizer, or the larger model of which this one is a part.
            if threading.current_thread() is thread and owner not in self._state:
                self._state.add(owner)
                self._state.add(args)

        def save_inputs(forward: Callable[..., Any], args: Arguments, options: dict[str, Any]) -> Any:
            if not self._history:  # later inputs, as in decoding, are the example's own work
                self._state.add((args, options))
            return forward(*args, **options)

        with self._restoring(), ExitStack() as listeners:
            if private.may_have_compiled():
                listeners.enter_context(torch.compiler.set_stance("force_eager"))
            listeners.enter_context(register_module_forward_pre_hook(save_outsider))
            listeners.enter_context(register_optimizer_step_pre_hook(save_outsider))
            for candidate, recorder in recorders.items():
                listeners.enter_context(intercepted(candidate.module, recorder))
            listeners.enter_context(intercepted(self._model, save_inputs))
            self._function(self._model)
        return {candidate: list(recorder.calls.values()) for candidate, recorder in recorders.items()}

    def seconds(self, swapped: Sequence[Candidate]) -> Seconds:
        with self._restoring(), applied(swapped):
            start = clock(self.devices)
            self._function(self._model)
            return (clock(self.devices) - start,)

    def breakage(self, swapped: Sequence[Candidate]) -> str | None:
        """How the example fails or differs with these swaps, or None."""
        for calm in Calm:
            try:
                if calm not in self._expected:
                    self._expected[calm] = self._outcome([], calm)
            except Exception as error:
                if calm is Calm.NONE:
                    raise
                return f"the example's results differ, and it does not run without its dropout ({describe(error)})"
            try:
                got = self._outcome(swapped, calm)
            except Exception as error:
                return f"after the swap the example raises {describe(error)}"
            difference = self._difference(self._expected[calm], got, swapped)
            if difference is None or not self.is_repeatable:
                return None
        self.is_repeatable = self._difference(self._expected[calm], self._outcome([], calm), []) is None
        return f"after the swap {difference}" if self.is_repeatable else None

    def restore(self) -> None:
        for call in reversed(self._history):  # so that each object ends in the earliest state that was seen
            call.arguments.restore()
        self._state.restore()
        torch.clear_autocast_cache()

    @contextmanager
    def _restoring(self) -> Iterator[None]:
        try:
            with kept_random_state(self.devices):
                for parameter in self._parameters:
                    parameter.grad = None
                yield
        finally:
            self.restore()

    def _outcome(self, swapped: Sequence[Candidate], calm: Calm) -> _Outcome:
        output: list[Any] = []
        masks = {x: list[Tensor]() for x in self._candidates if not swapped and x.skips_padding}

        def keep_output(forward: Callable[..., Any], args: Arguments, options: dict[str, Any]) -> Any:
            returned = forward(*args, **options)
            output[:] = values_in(returned)
            return returned

        def keep_mask(candidate: Candidate, forward: Callable[..., Any], args: Arguments, options: Any) -> Any:
            if (mask := candidate.swaps[0].adapter.kept_positions(candidate.module, args, options)) is not None:
                masks[candidate].append(mask.clone())
            return forward(*args, **options)

        with self._restoring(), applied(swapped), ExitStack() as listeners:
            for candidate in masks:
                listeners.enter_context(intercepted(candidate.module, partial(keep_mask, candidate)))
            listeners.enter_context(intercepted(self._model, keep_output))
            with calm.applied(x.module for x in self._candidates):
                result = self._function(self._model)
            return _Outcome(values_in(result), output, [x.grad for x in self._parameters], masks)

    def _difference(self, old: _Outcome, new: _Outcome, swapped: Sequence[Candidate]) -> str | None:
        tolerance = max((call.tolerance for call in self._history), default=FULL)
        masks = [mask for x in swapped if x.skips_padding for mask in old.masks[x]]
        found = values_differ(old.result, new.result, masks, tolerance)
        # A sum may cancel to rounding noise, as that of a layer norm's output does. Then its terms decide.
        only_scalars = all(isinstance(x, Tensor) and x.dim() == 0 for x in old.result)
        if old.output and only_scalars and (found or not old.result):
            # A scalar that has changed may have read the padding, so the padding is then compared too.
            found = values_differ(old.output, new.output, [] if found else masks, tolerance)
        if found:
            return f"the example's results {found}"
        # Every gradient is noise if the example sums a softmax, so the weights give a scale too.
        weight = max((float(x.detach().norm()) for x in self._parameters if x.requires_grad), default=0.0)
        found = gradients_differ(old.gradients, new.gradients, tolerance, floor=tolerance.values * weight)
        return found and f"the example's gradients {found}"
