"""Making two versions of a module comparable in training mode.

One seed is not enough. The kernels draw their own dropout masks, and torch fills a random tensor in the order of its
memory, so the noise that a caller adds to an output depends on that output's strides.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fastmc import private

_aten = torch.ops.aten
_SCALE = 0.9  # not 1, so that a dropout which a swap would leave out still shows


class Calm(Enum):
    """How much of the noise is taken away. A comparison tries each in turn, to stay as near the real run as it can."""

    NONE = auto()
    DROPOUT_ATTRIBUTES = auto()
    ALL = auto()

    @contextmanager
    def applied(self, modules: Iterable[Module]) -> Iterator[None]:
        """`modules` are those that a swap may give other dropout masks."""
        with ExitStack() as undo:
            if self is not Calm.NONE:
                for layer in (layer for module in modules for layer in module.modules()):
                    probabilities = _dropout_probabilities(layer)
                    undo.callback(vars(layer).update, probabilities)
                    vars(layer).update(dict.fromkeys(probabilities, 0.0))
            if self is Calm.ALL:
                undo.enter_context(SteadyNoise())
            yield


def _dropout_probabilities(layer: Module) -> dict[str, float]:
    if isinstance(layer, torch.nn.Dropout):
        return {"p": layer.p}
    return {name: x for name, x in vars(layer).items() if "dropout" in name and isinstance(x, float)}


class SteadyNoise(private.DispatchMode):
    """Turns torch's dropout into a fixed scaling, and makes its other noise independent of strides."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _aten.bernoulli_.float and len(args) == 2 and args[0].is_floating_point():
            return args[0].fill_(args[1] * _SCALE)  # dropout goes on to divide by this chance of keeping a unit
        if func is _aten.native_dropout.default or func is _aten.dropout.default:
            return func(args[0] * _SCALE if args[1] and args[2] else args[0], 0.0, args[2])
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        is_random = torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())
        if is_random and len(tensors) == 1 and args and args[0] is tensors[0]:
            result = func(args[0].contiguous(), *args[1:], **kwargs)
            return args[0].copy_(result) if private.writes_an_argument(func) else result
        return func(*args, **kwargs)
