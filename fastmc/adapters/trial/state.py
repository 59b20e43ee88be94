"""Saving and restoring everything that running a model can change, so that `patch` leaves no trace of its runs."""

import gc
import random
import sys
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from operator import is_
from types import SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from fastmc import private

# This many plain objects are followed from a module. That reaches a cache (1) and the cache's layers (2). Going further
# would reach trainers and their data sets.
_MAX_OBJECT_DEPTH = 2


class _TensorState(NamedTuple):
    tensor: Tensor
    memory: Tensor  # The tensor's `data`, which a run may replace.
    values: Tensor  # A copy of the values, which a run may edit in place.


class _LeafState(NamedTuple):
    tensor: Tensor
    grad: Tensor | None
    requires_grad: bool


@contextmanager
def preserved_random_state(devices: Iterable[torch.device]) -> Iterator[None]:
    """Restore the generators of Python, NumPy and torch (on the CPU and on `devices`) after a `with` block."""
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
    """A copy of the attributes, container entries, tensor values and gradients that are reachable from some objects.

    `restore` writes them back into the same objects, and touches only those that have changed. Without
    `enters_modules`, the contents of modules are not copied.
    """

    def __init__(self, root: Any, *, enters_modules: bool = True) -> None:
        self._enters_modules = enters_modules
        self._seen: dict[int, Any] = {}  # Holding the objects stops their ids from being reused.
        self._containers: list[tuple[Any, list[Any]]] = []
        self._tensors: list[_TensorState] = []
        self._leaves: list[_LeafState] = []
        self._arrays: list[tuple[np.ndarray[Any, Any], np.ndarray[Any, Any]]] = []
        self._generators: list[tuple[torch.Generator, Tensor]] = []
        self.add(root)

    def __contains__(self, x: Any) -> bool:
        return id(x) in self._seen

    def add(self, root: Any) -> None:
        """Copy the state of `root` too. An object that was added earlier retains its earlier state."""
        pending = deque([(root, _MAX_OBJECT_DEPTH)])
        while pending:
            x, depth_left = pending.popleft()
            if x in self:
                continue
            if isinstance(x, Module):
                inner, depth_left = _contents(x) if self._enters_modules else [], _MAX_OBJECT_DEPTH
            elif not _is_stateful_object(x):
                inner = self._save(x)
            elif depth_left:
                inner, depth_left = [vars(x)], depth_left - 1
            else:
                continue
            self._seen[id(x)] = x
            pending.extend((y, depth_left) for y in inner)

    def _save(self, x: Any) -> list[Any]:
        """Copy the state of `x` itself, and return the objects inside it."""
        if isinstance(x, (dict, list, set, deque)):
            self._containers.append((x, entries := _entries(x)))
            return entries
        if isinstance(x, torch.Generator):
            self._generators.append((x, x.get_state()))
        elif type(x) is np.ndarray and x.flags.writeable:
            self._arrays.append((x, x.copy()))
        elif isinstance(x, Tensor):
            if x.layout == torch.strided and not (x.is_nested or x.is_meta or x.is_quantized):
                self._tensors.append(_TensorState(x, x.data, x.data.clone()))
            if x.is_leaf:
                self._leaves.append(_LeafState(x, x.grad, x.requires_grad))
                return [x.grad]
        return list(x) if isinstance(x, tuple) else []

    def restore(self) -> None:
        for container, entries in self._containers:
            if len(now := _entries(container)) != len(entries) or not all(map(is_, now, entries)):
                _refill(container, entries)
        for array, copy in reversed(self._arrays):
            np.copyto(array, copy)
        for x, memory, values in reversed(self._tensors):  # Views may overlap, and the earliest copy must win.
            if _memory_layout(x) != _memory_layout(memory):
                x.data = memory
            # An edit through `.data` does not change the version counter, so the values must be compared.
            if not memory.equal(values) and not (memory.isnan() & values.isnan() | (memory == values)).all():
                with torch.inference_mode():  # This mode may write to any tensor, inference tensors included.
                    memory.copy_(values)
        for x, gradient, requires_grad in self._leaves:
            if x.requires_grad != requires_grad:
                x.requires_grad_(requires_grad)
            x.grad = gradient
        for generator, state in self._generators:
            generator.set_state(state)


class Watcher(private.DispatchMode):
    """Adds to `state` each older tensor that a run is about to change, or that may get a gradient from it."""

    def __init__(self, state: SavedState) -> None:
        super().__init__()
        self._state, self._new = state, WeakSet[torch.UntypedStorage]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = _plain_tensors((args, kwargs))
        written = _plain_tensors((args[:1], kwargs)) if private.writes_an_argument(func) else []
        for x in [*written, *(x for x in inputs if x.requires_grad and x.is_leaf)]:
            if x.untyped_storage() not in self._new:
                self._state.add(x)
        result = func(*args, **kwargs)
        self._new |= {x.untyped_storage() for x in _plain_tensors(result)} - {x.untyped_storage() for x in inputs}
        return result


def _plain_tensors(tree: Any) -> list[Tensor]:
    tensors = (x for x in private.tree_leaves(tree) if type(x) in (Tensor, torch.nn.Parameter))
    return [x for x in tensors if x.layout == torch.strided and not x.is_nested]


def schedulers_and_scalers() -> list[Any]:
    """Find every learning-rate scheduler and gradient scaler. Torch offers no hook that would reveal their use."""
    kinds = torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler
    return [x for x in gc.get_objects() if issubclass(type(x), kinds)]


def _contents(module: Module) -> list[Any]:
    """What a module holds. A scripted module stores its tensors and children outside its `__dict__`."""
    return [vars(module), *module.parameters(recurse=False), *module.buffers(recurse=False), *module.children()]


def _is_stateful_object(x: Any) -> bool:
    """Whether `x` is a plain object whose attributes should be restored.

    Objects from the standard library, such as queues and loggers, are left alone because other code shares them.
    """
    if isinstance(x, (Tensor, type, dict, list, tuple)) or not isinstance(getattr(x, "__dict__", None), dict):
        return False
    return isinstance(x, SimpleNamespace) or type(x).__module__.partition(".")[0] not in sys.stdlib_module_names


def _memory_layout(x: Tensor) -> tuple[Any, ...]:
    return x.device, x.data_ptr(), x.dtype, x.shape, x.stride()


def _entries(container: Collection[Any]) -> list[Any]:
    """The contents of a container as a flat list, in which a dict's keys and values alternate."""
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
