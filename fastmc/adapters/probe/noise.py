"""Removing randomness, so that a module and its replacement can be compared in training mode.

Using the same seed is not enough, for two reasons. The kernels draw their own dropout masks. And torch fills a random
tensor in memory order, so the noise that a caller adds to an output depends on that output's strides, which a swap may
change.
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
# Dropout becomes a multiplication by this. It is not 1, so that a swap which omits a dropout still gives other values.
_SCALE = 0.9


class NoiseRemoval(Enum):
    """How much randomness is removed. A comparison tries the levels in order, to stay close to the real run."""

    NONE = auto()
    DROPOUT_ATTRIBUTES = auto()  # The dropout probabilities of the swapped modules are set to zero.
    ALL = auto()  # In addition, everything runs under `RepeatableNoise`.

    @contextmanager
    def applied(self, modules: Iterable[Module]) -> Iterator[None]:
        """Apply this level inside a `with` block. `modules` are those whose dropout masks a swap may change."""
        with ExitStack() as undo:
            if self is not NoiseRemoval.NONE:
                for layer in (layer for module in modules for layer in module.modules()):
                    probabilities = _dropout_probabilities(layer)
                    undo.callback(vars(layer).update, probabilities)
                    vars(layer).update(dict.fromkeys(probabilities, 0.0))
            if self is NoiseRemoval.ALL:
                undo.enter_context(RepeatableNoise())
            yield


def _dropout_probabilities(layer: Module) -> dict[str, float]:
    if isinstance(layer, torch.nn.Dropout):
        return {"p": layer.p}
    return {name: x for name, x in vars(layer).items() if "dropout" in name and isinstance(x, float)}


class RepeatableNoise(private.DispatchMode):
    """A dispatch mode that turns torch's dropout into a fixed scaling, and makes other noise independent of strides."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _aten.bernoulli_.float and len(args) == 2 and args[0].is_floating_point():
            mask, keep_probability = args
            return mask.fill_(keep_probability * _SCALE)  # Dropout then divides its mask by that probability.
        if func is _aten.native_dropout.default or func is _aten.dropout.default:
            input, p, training = args
            return func(input * _SCALE if p and training else input, 0.0, training)
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        is_random = torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())
        if is_random and len(tensors) == 1 and args and args[0] is tensors[0]:
            result = func(args[0].contiguous(), *args[1:], **kwargs)
            return args[0].copy_(result) if private.writes_an_argument(func) else result
        return func(*args, **kwargs)
