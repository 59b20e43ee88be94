"""The calls that a module got during an example, kept so that it can be given them again by itself."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fastmc.adapters.adapter import Arguments
from fastmc.adapters.comparison import tolerance_for
from fastmc.adapters.state import SavedState
from fastmc.private import tree_leaves, tree_map_only


def tensors_in(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


class Call:
    """One call, cut off from the graph that led to it."""

    def __init__(self, module: Module, args: Arguments, options: dict[str, Any]) -> None:
        leaves: dict[int, Tensor] = {}

        def as_leaf(x: Tensor) -> Tensor:
            # A tensor that came twice stays one tensor, since attention looks for that.
            return leaves.setdefault(id(x), x if x.is_leaf else x.detach().requires_grad_())

        self.module = module
        self.args, self.options = tree_map_only(Tensor, as_leaf, (args, options))
        self.arguments = SavedState((self.args, self.options), enters_modules=False)
        # Weight dropout sets a module's tensors just before it calls the module.
        self._attributes = [
            (layer, name, tree_map_only(Tensor, as_leaf, value))
            for layer in module.modules()
            for name, value in vars(layer).items()
            if name == "training" or tensors_in(value)
        ]
        self.leaves = [x for x in leaves.values() if x.requires_grad]
        self.is_training = module.training
        self._inference, self._grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        kinds = {"cpu", *(x.device.type for x in leaves.values())}
        self._autocast = {kind: (torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in kinds}
        self.tolerance = tolerance_for(leaves.values(), any(enabled for _, enabled in self._autocast.values()))
        self.count = 0  # how many calls this one stands for
        self.differentiated: set[int] = set()  # the output tensors that the example's own backward pass reached

    def prepare(self) -> None:
        """Put the arguments and the module's tensors as they were just before the call."""
        self.arguments.restore()
        for layer, name, value in self._attributes:
            vars(layer)[name] = tree_map_only(Tensor, lambda x: x, value)  # in new containers, which the call may edit

    @contextmanager
    def gradient_mode(self) -> Iterator[None]:
        with torch.inference_mode(self._inference), torch.set_grad_enabled(self._grad):
            yield

    def forward(self) -> Any:
        with ExitStack() as modes:
            for kind, (dtype, enabled) in self._autocast.items():
                modes.enter_context(torch.autocast(kind, dtype, enabled))
            return type(self.module).forward(self.module, *self.args, **self.options)


class Recorder:
    """Keeps the first call of each mode and rough size, and counts the others, so a long loop takes little memory."""

    def __init__(self, module: Module, history: list[Call]) -> None:
        self._module, self._history = module, history
        self.calls: dict[Any, Call] = {}

    def __call__(self, forward: Callable[..., Any], args: Arguments, options: dict[str, Any]) -> Any:
        tensors = tensors_in((args, options))
        modes = (
            self._module.training,
            torch.is_grad_enabled(),
            *(torch.is_autocast_enabled(x.device.type) for x in tensors),
        )
        flags = tuple(x for x in (*args, *options.values()) if isinstance(x, bool))
        sizes = tuple((x.dtype, round(2 * math.log2(1 + x.numel()))) for x in tensors)  # in steps of 1.4 times
        if (call := self.calls.get(key := (modes, flags, sizes))) is None:
            call = self.calls[key] = Call(self._module, args, options)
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
