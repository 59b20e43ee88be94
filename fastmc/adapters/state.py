"""What running a model can change, saved so that it can be put back."""

import random
import sys
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from operator import is_
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

# A cache is one object away from its module, and its layers are two. Further on lie trainers and their data sets.
_REACH = 2


@contextmanager
def kept_random_state(devices: Iterable[torch.device]) -> Iterator[None]:
    """Put back the generators of Python, NumPy and torch, on the CPU and on `devices`."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.enter_context(torch.random.fork_rng([]))
        for device in accelerators(devices):
            undo.enter_context(torch.random.fork_rng([device], device_type=device.type))
        yield


def accelerators(devices: Iterable[torch.device]) -> list[torch.device]:
    return [device for device in devices if device.type not in ("cpu", "meta")]


def devices_of(module: Module) -> set[torch.device]:
    return {x.device for x in chain(module.parameters(), module.buffers())}


class SavedState:
    """The attributes, container entries, tensor values and gradients that can be reached from some objects.

    `restore` writes into the same objects, and only into those that have changed.
    """

    def __init__(self, root: Any, *, enters_modules: bool = True) -> None:
        self._enters_modules = enters_modules
        self._seen: dict[int, Any] = {}  # holding the objects keeps their ids from being used again
        self._containers: list[tuple[Any, list[Any]]] = []
        self._tensors: list[tuple[Tensor, Tensor, Tensor]] = []  # each, its memory, and a copy of its values
        self._leaves: list[tuple[Tensor, Tensor | None, bool]] = []  # each, its `grad` and its `requires_grad`
        self._generators: list[tuple[torch.Generator, Tensor]] = []
        self.add(root)

    def __contains__(self, x: Any) -> bool:
        return id(x) in self._seen

    def add(self, root: Any) -> None:
        """Save `root` too. What has been saved already keeps its earlier state."""
        pending = deque([(root, _REACH)])
        while pending:
            x, reach = pending.popleft()
            if x in self:
                continue
            if isinstance(x, Module):
                inner, reach = _contents(x) if self._enters_modules else [], _REACH
            elif not _is_stateful_object(x):
                inner = self._save(x)
            elif reach:
                inner, reach = [vars(x)], reach - 1
            else:
                continue
            self._seen[id(x)] = x
            pending.extend((y, reach) for y in inner)

    def _save(self, x: Any) -> list[Any]:
        """Saves `x` itself, and returns what it holds."""
        if isinstance(x, (dict, list, set, deque)):
            self._containers.append((x, entries := _entries(x)))
            return entries
        if isinstance(x, torch.Generator):
            self._generators.append((x, x.get_state()))
        elif isinstance(x, Tensor):
            if x.layout == torch.strided and not (x.is_nested or x.is_meta or x.is_quantized):
                self._tensors.append((x, x.data, x.data.clone()))
            if x.is_leaf:
                self._leaves.append((x, x.grad, x.requires_grad))
                return [x.grad]
        return list(x) if isinstance(x, tuple) else []

    def restore(self) -> None:
        for container, entries in self._containers:
            if len(now := _entries(container)) != len(entries) or not all(map(is_, now, entries)):
                _refill(container, entries)
        for x, memory, values in self._tensors:
            if _place(x) != _place(memory):
                x.data = memory
            # An edit through `.data` moves no version counter, so only the values can tell.
            if not memory.equal(values) and not (memory.isnan() & values.isnan() | (memory == values)).all():
                with torch.inference_mode():  # which may write to any tensor
                    memory.copy_(values)
        for x, gradient, requires_grad in self._leaves:
            if x.requires_grad != requires_grad:
                x.requires_grad_(requires_grad)
            x.grad = gradient
        for generator, state in self._generators:
            generator.set_state(state)


def _contents(module: Module) -> list[Any]:
    """A scripted module keeps its tensors and children outside its attributes."""
    return [vars(module), *module.parameters(recurse=False), *module.buffers(recurse=False), *module.children()]


def _is_stateful_object(x: Any) -> bool:
    """Whether `x` keeps its state in attributes. Python's own objects, such as queues and loggers, serve others too."""
    if isinstance(x, (Tensor, type, dict, list, tuple)) or not isinstance(getattr(x, "__dict__", None), dict):
        return False
    return isinstance(x, SimpleNamespace) or type(x).__module__.partition(".")[0] not in sys.stdlib_module_names


def _place(x: Tensor) -> tuple[Any, ...]:
    return x.device, x.data_ptr(), x.dtype, x.shape, x.stride()


def _entries(container: Collection[Any]) -> list[Any]:
    """A dict's keys and values alternate."""
    return list(chain.from_iterable(container.items()) if isinstance(container, dict) else container)


def _refill(container: Any, entries: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(entries[::2], entries[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(entries)
    else:
        container.extend(entries)
