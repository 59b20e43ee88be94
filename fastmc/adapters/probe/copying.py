"""A throwaway copy of a module for the probe to run on, and a way to see which attributes a call writes."""

import copy
from collections import deque
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from fastmc import private

_CONTAINERS = (list, dict, set, deque)


def random_copy(
    module: Module, device: torch.device, dtype: torch.dtype, sizes: dict[int, int] | None = None
) -> Module:
    """A copy of `module` with no hooks, whose floating-point tensors are random and are tied as the module's are.

    `sizes` maps old sizes to new ones, both in the shapes of those tensors and in integer attributes.

    `deepcopy` is not used, because it would follow hooks and back references into the whole model, and it refuses
    pruned weights.
    """
    copies: dict[int, Any] = {}
    sizes = sizes or {}

    def copied(x: Any) -> Any:
        if isinstance(x, _CONTAINERS):
            return copy.copy(x)
        if type(x) is int:
            return sizes.get(x, x)
        if isinstance(x, Tensor) and id(x) not in copies:
            shape = [sizes.get(size, size) for size in x.shape]
            copies[id(x)] = _random_like(x, shape, device, dtype) if x.is_floating_point() else x.to(device, copy=True)
        return copies.get(id(x), x)

    for layer in module.modules():
        copies[id(layer)] = object.__new__(type(layer))
    for layer in module.modules():
        vars(copies[id(layer)]).update(private.copied_state(layer, copied))
    result: Module = copies[id(module)]
    for layer in result.modules():
        if isinstance(layer, torch.nn.RNNBase):
            private.relist_rnn_weights(layer)
    return result


def _random_like(x: Tensor, shape: list[int], device: torch.device, dtype: torch.dtype) -> Tensor:
    if not isinstance(x, Parameter) and x.dim() < 2:
        return (torch.rand(shape) + 0.5).to(device, dtype)  # It may be a variance or a divisor, so it is positive.
    values = (torch.randn(shape) * max((1, *shape)) ** -0.5).to(device, dtype)
    return Parameter(values) if isinstance(x, Parameter) else values


class Snapshot:
    """A module's attributes at one moment, to find those that a call then writes."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._before = self._read()

    def changed(self) -> set[str]:
        def is_same(name: str, value: Any, version: int) -> bool:
            return name in self._before and self._before[name][0] is value and self._before[name][1] == version

        return {name for name, (value, version) in self._read().items() if not is_same(name, value, version)}

    def _read(self) -> dict[str, tuple[Any, int]]:
        """Each attribute's value, with a version number that changes when the value is edited in place."""
        return {
            f"{path}.{name}".lstrip("."): (x, private.edit_count(x) if isinstance(x, Tensor) else _size(x))
            for path, layer in self._module.named_modules()
            for name, x in {**vars(layer), **dict(layer.named_buffers(recurse=False))}.items()
            if name not in private.RNN_WEIGHT_LISTS  # Torch rebuilds these lists of weights by itself when needed.
        }


def _size(x: Any) -> int:
    return len(x) if isinstance(x, _CONTAINERS) else 0
