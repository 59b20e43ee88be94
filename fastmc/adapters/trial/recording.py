"""Recording the calls that a module receives during the example, so that they can be replayed on the module alone."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fastmc.adapters.adapter import Arguments
from fastmc.adapters.trial.comparison import tolerance_for
from fastmc.adapters.trial.state import SavedState
from fastmc.private import tree_leaves, tree_map_only


def tensors_in(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


class RecordedCall:
    """The arguments, module attributes and modes of one call, detached from the autograd graph that led to it."""

    def __init__(self, module: Module, args: Arguments, options: dict[str, Any]) -> None:
        leaves: dict[int, Tensor] = {}

        def as_leaf(x: Tensor) -> Tensor:
            # A tensor that was passed twice stays one object, because attention detects self-attention by identity.
            return leaves.setdefault(id(x), x if x.is_leaf else x.detach().requires_grad_())

        self.module = module
        self.args, self.options = tree_map_only(Tensor, as_leaf, (args, options))
        self.arguments = SavedState((self.args, self.options), enters_modules=False)
        # The module's tensors are recorded too, because weight dropout replaces them just before each call.
        self._attributes = [
            (layer, name, tree_map_only(Tensor, as_leaf, value))
            for layer in module.modules()
            for name, value in vars(layer).items()
            if name == "training" or tensors_in(value)
        ]
        self.leaves = [x for x in leaves.values() if x.requires_grad]
        self.is_training = module.training
        self._inference, self._grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        device_types = {"cpu", *(x.device.type for x in leaves.values())}
        self._autocast = {
            device_type: (torch.get_autocast_dtype(device_type), torch.is_autocast_enabled(device_type))
            for device_type in device_types
        }
        self.tolerance = tolerance_for(leaves.values(), any(enabled for _, enabled in self._autocast.values()))
        self.count = 0  # The number of similar calls that this one represents.
        self.differentiated: set[int] = set()  # The indices of the outputs that the example's backward pass reached.

    def prepare(self) -> None:
        """Restore the arguments and the module's tensors to their state just before the recorded call."""
        self.arguments.restore()
        for layer, name, value in self._attributes:
            # The identity map rebuilds the containers around the tensors, since the call may edit them.
            vars(layer)[name] = tree_map_only(Tensor, lambda x: x, value)

    @contextmanager
    def gradient_mode(self) -> Iterator[None]:
        with torch.inference_mode(self._inference), torch.set_grad_enabled(self._grad):
            yield

    def forward(self) -> Any:
        """Replay the call on the module's current class, under the recorded autocast mode and without its hooks."""
        with ExitStack() as modes:
            for device_type, (dtype, enabled) in self._autocast.items():
                modes.enter_context(torch.autocast(device_type, dtype, enabled))
            return type(self.module).forward(self.module, *self.args, **self.options)


class Recorder:
    """Records the calls of one module, as the `around` function of `intercepted`.

    It stores only the first call of each mode and approximate size, and counts the others, so that a long loop takes
    little memory.
    """

    def __init__(self, module: Module, history: list[RecordedCall]) -> None:
        self._module, self._history = module, history
        self.calls: dict[Any, RecordedCall] = {}

    def __call__(self, forward: Callable[..., Any], args: Arguments, options: dict[str, Any]) -> Any:
        tensors = tensors_in((args, options))
        modes = (
            self._module.training,
            torch.is_grad_enabled(),
            *(torch.is_autocast_enabled(x.device.type) for x in tensors),
        )
        flags = tuple(x for x in (*args, *options.values()) if isinstance(x, bool))
        # Sizes fall into buckets that are each about 1.4 times as large as the last.
        sizes = tuple((x.dtype, round(2 * math.log2(1 + x.numel()))) for x in tensors)
        if (call := self.calls.get(key := (modes, flags, sizes))) is None:
            call = self.calls[key] = RecordedCall(self._module, args, options)
            self._history.append(call)
        call.count += 1
        output = forward(*args, **options)
        for index, y in enumerate(tensors_in(output)):
            if y.grad_fn is not None:
                y.register_hook(partial(_note_gradient, call.differentiated, index))
        return output


def _note_gradient(reached: set[int], index: int, gradient: Tensor | None) -> None:
    if gradient is not None:
        reached.add(index)
