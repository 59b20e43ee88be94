"""The keys and values of the steps that a decoder has taken."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastmc import tracing
from fastmc.nn.step_buffer import StepBuffer
from fastmc.ops.arguments import Arguments, check_positive
from fastmc.reference.masks import kept


class Contents(NamedTuple):
    """All that a cache holds. A change replaces it in one assignment, so a call that raises changes nothing."""

    # An empty tensor [steps,0]. `torch.compile` would take a module's integer for a constant, but lets a size vary.
    counter: Tensor
    keys: StepBuffer  # [B,*,steps,d]
    values: StepBuffer
    kept: StepBuffer | None  # bool [B,steps,1], once any step has come with a mask


def _counter(steps: int) -> Tensor:
    return torch.empty((steps, 0), device="cpu")


class KVCache:
    """The keys and values that one attention layer has seen so far, for incremental decoding.

    It holds up to `capacity` steps, padded ones included, and takes its other sizes, its dtype and its
    device from the first `append`. Steps keep their places and a mask says which ones each sample
    kept, so attending to the cache equals attending to all the appended steps at once, and no method
    reads a value back from a GPU.

    Its memory grows with the steps taken. Each step may come in any gradient mode, and gradients flow as they would
    through `torch.cat`.
    """

    def __init__(self, capacity: int) -> None:
        capacity = check_positive("KVCache", "capacity", capacity)
        self._capacity = capacity
        self.reset()

    def reset(self) -> None:
        """Forget everything. The next batch may have any size."""
        self._contents: Contents | None = None

    @property
    def capacity(self) -> int:
        return self._capacity

    @property
    def steps(self) -> int:
        """How many steps have been appended, padded ones included."""
        return 0 if self._contents is None else self._contents.counter.shape[0]

    @property
    def lengths(self) -> Tensor:
        """How many steps each sample has kept, as int64 [B]."""
        keys, _, mask = self.read()
        return keys.new_full(keys.shape[:1], self.steps, dtype=torch.int64) if mask is None else mask.sum(1)

    def read(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """`key`, `value` and `key_mask` for `masked_attention`. They share the cache's memory: do not change them."""
        if self._contents is None:
            raise ValueError("KVCache: the cache is empty: append keys and values first")
        counter, keys, values, flags = self._contents
        steps = counter.shape[0]
        return keys.read(steps), values.read(steps), None if flags is None else flags.read(steps).squeeze(2)

    def append(self, key: Tensor, value: Tensor, *, mask: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor | None]:
        """Add new steps, and return `read()`. A call that raises leaves the cache as it was.

        Args:
            key: [B,heads,L,d], or [B,L,d] for one head.
            value: [B,heads,L,dv] or [B,L,dv].
            mask: which of the new steps to keep: bool or integer [B,L], or integer lengths [B].
        """
        if tracing.exporter():
            raise NotImplementedError(
                "KVCache: a cache cannot be exported, since the file would keep the example's count of steps: make the "
                "earlier keys and values inputs of the model, and call `masked_attention` with align='bottom_right'"
            )
        check = Arguments("KVCache", "key", key)
        key, value = check.data("key", key), check.data("value", value)
        if key.dim() not in (3, 4):
            raise ValueError(f"KVCache: key has shape {tuple(key.shape)}, but must be [B,heads,L,d] or [B,L,d]")
        check.shaped("value", value, (*key.shape[:-1], *value.shape[-1:]), "one value for each key")
        batch, count, start = key.shape[0], key.shape[-2], self.steps
        mask = check.padding("mask", mask, batch, count)
        valid = None if mask is None else kept(mask, key, "KVCache: mask", -2)
        if start + count > self._capacity:
            raise ValueError(
                f"KVCache: {count} more steps do not fit: it holds {start}, and its capacity is {self._capacity}"
            )
        if self._contents is None:
            keys, values, flags = _empty_buffer(key), _empty_buffer(value), None
        else:
            _, keys, values, flags = self._contents
            _check_fit("key", key, keys.storage)
            _check_fit("value", value, values.storage)

        if flags is None and valid is not None:
            flags = StepBuffer(valid.new_ones((batch, start, 1)))
        if flags is not None:
            new_flags = flags.storage.new_ones((batch, count, 1)) if valid is None else valid.unsqueeze(2)
            flags = flags.extended(start, new_flags, self._capacity)
        keys, values = keys.extended(start, key, self._capacity), values.extended(start, value, self._capacity)
        self._contents = Contents(_counter(start + count), keys, values, flags)
        return self.read()

    def reorder(self, index: Tensor) -> None:
        """Make sample `i` a copy of sample `index[i]`, as beam search does. The batch may change size."""
        keys, values, mask = self.read()
        if not isinstance(index, Tensor) or index.dtype not in (torch.int64, torch.int32):
            raise TypeError(f"KVCache: index is {getattr(index, 'dtype', type(index))}, but must be an int64 tensor")
        if index.dim() != 1:
            raise ValueError(f"KVCache: index has shape {tuple(index.shape)}, but must have one dimension")
        if index.is_cpu and not torch.compiler.is_compiling():
            for sample in index.tolist():
                if not 0 <= sample < len(keys):
                    raise ValueError(f"KVCache: index holds {sample}, but the cache has {len(keys)} samples")
        index = index.to(keys.device, non_blocking=index.is_cpu)
        mask = None if mask is None else mask.index_select(0, index)
        self._hold(keys.index_select(0, index), values.index_select(0, index), mask)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._capacity, self._contents = state["_capacity"], state.get("_contents")
        if state.get("_buffers"):  # pickled by release 0.1.0
            flags = None if state["_kept"] is None else StepBuffer(state["_kept"].unsqueeze(2))
            keys, values = (StepBuffer(x.detach()) for x in state["_buffers"])
            self._contents = Contents(_counter(state["_steps"]), keys, values, flags)

    def __copy__(self) -> "KVCache":
        """A cache that goes on from the same steps by itself."""
        fork = KVCache(self._capacity)
        if self._contents is not None:
            fork._hold(*self.read())
        return fork

    def _hold(self, keys: Tensor, values: Tensor, mask: Tensor | None) -> None:
        flags = None if mask is None else StepBuffer.holding(mask.unsqueeze(2))
        self._contents = Contents(_counter(keys.shape[-2]), StepBuffer.holding(keys), StepBuffer.holding(values), flags)

    def __repr__(self) -> str:
        return f"KVCache(capacity={self._capacity}, steps={self.steps})"


def _check_fit(name: str, x: Tensor, buffer: Tensor) -> None:
    if x.shape[:-2] != buffer.shape[:-2] or x.shape[-1] != buffer.shape[-1]:
        expected = (*buffer.shape[:-2], x.shape[-2], buffer.shape[-1])
        raise ValueError(
            f"KVCache: {name} has shape {tuple(x.shape)}, but the cached steps need {expected}: "
            "reset the cache for a new batch"
        )
    if x.device != buffer.device:
        raise ValueError(f"KVCache: {name} is on {x.device}, but the cached steps are on {buffer.device}")
    if x.dtype != buffer.dtype:
        raise TypeError(f"KVCache: {name} has dtype {x.dtype}, but the cached steps need {buffer.dtype}")


def _empty_buffer(like: Tensor) -> StepBuffer:
    return StepBuffer(like.new_empty((*like.shape[:-2], 0, like.shape[-1])))
