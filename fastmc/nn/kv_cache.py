"""`KVCache`."""

import torch
from torch import Tensor

from fastmc import tracing
from fastmc.ops.arguments import Arguments, check_positive
from fastmc.reference.masks import kept


class KVCache:
    """The keys and values that one attention layer has seen so far, for incremental decoding.

    It holds up to `capacity` steps, padded ones included, and takes its other sizes, its dtype and its
    device from the first `append`. Steps keep their places and a mask says which ones each sample
    kept, so attending to the cache equals attending to all the appended steps at once, and no method
    reads a value back from a GPU.
    """

    def __init__(self, capacity: int) -> None:
        capacity = check_positive("KVCache", "capacity", capacity)
        self._capacity = capacity
        self.reset()

    def reset(self) -> None:
        """Forget everything. The next batch may have any size."""
        self._steps = 0
        self._buffers: list[Tensor] = []  # keys and values, [B,*,capacity,d]
        self._kept: Tensor | None = None  # bool [B,capacity], once any step has come with a mask

    @property
    def capacity(self) -> int:
        return self._capacity

    @property
    def steps(self) -> int:
        """How many steps have been appended, padded ones included."""
        return self._steps

    @property
    def lengths(self) -> Tensor:
        """How many steps each sample has kept, as int64 [B]."""
        keys, _, mask = self.read()
        return keys.new_full(keys.shape[:1], self._steps, dtype=torch.int64) if mask is None else mask.sum(1)

    def read(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """`key`, `value` and `key_mask` for `masked_attention`: views, good until the cache next changes."""
        if not self._buffers:
            raise ValueError("KVCache: the cache is empty: append keys and values first")
        keys, values = self._buffers
        mask = None if self._kept is None else self._kept.narrow(1, 0, self._steps)
        return keys.narrow(-2, 0, self._steps), values.narrow(-2, 0, self._steps), mask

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
        new = check.data("key", key), check.data("value", value)
        if key.dim() not in (3, 4):
            raise ValueError(f"KVCache: key has shape {tuple(key.shape)}, but must be [B,heads,L,d] or [B,L,d]")
        check.shaped("value", value, (*key.shape[:-1], *value.shape[-1:]), "one value for each key")
        batch, count, start = key.shape[0], key.shape[-2], self._steps
        mask = check.padding("mask", mask, batch, count)
        valid = None if mask is None else kept(mask, key, "KVCache: mask", -2)
        if start + count > self._capacity:
            raise ValueError(
                f"KVCache: {count} more steps do not fit: it holds {start}, and its capacity is {self._capacity}"
            )
        for name, x, buffer in zip(("key", "value"), new, self._buffers, strict=False):
            _check_fit(name, x, buffer)

        buffers = self._buffers or [x.new_empty((*x.shape[:-2], self._capacity, x.shape[-1])) for x in new]
        self._buffers = [_written(buffer, x, -2, start) for buffer, x in zip(buffers, new, strict=True)]
        if valid is not None:
            flags = valid.new_ones((batch, self._capacity)) if self._kept is None else self._kept
            self._kept = _written(flags, valid, 1, start)
        self._steps += count
        return self.read()

    def reorder(self, index: Tensor) -> None:
        """Make sample `i` a copy of sample `index[i]`, as beam search does. The batch may change size."""
        keys, values, _ = self.read()
        if not isinstance(index, Tensor) or index.dtype not in (torch.int64, torch.int32):
            raise TypeError(f"KVCache: index is {getattr(index, 'dtype', type(index))}, but must be an int64 tensor")
        if index.dim() != 1:
            raise ValueError(f"KVCache: index has shape {tuple(index.shape)}, but must have one dimension")
        if index.is_cpu and not torch.compiler.is_compiling():
            for sample in index.tolist():
                if not 0 <= sample < len(keys):
                    raise ValueError(f"KVCache: index holds {sample}, but the cache has {len(keys)} samples")
        index = index.to(keys.device, non_blocking=index.is_cpu)
        buffers = self._buffers
        if len(index) != len(keys):
            buffers = [x.new_empty((len(index), *x.shape[1:])) for x in buffers]
        chosen = keys.index_select(0, index), values.index_select(0, index)
        self._buffers = [_written(buffer, x, -2, 0) for buffer, x in zip(buffers, chosen, strict=True)]
        self._kept = None if self._kept is None else self._kept.index_select(0, index)

    def __repr__(self) -> str:
        return f"KVCache(capacity={self._capacity}, steps={self._steps})"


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


def _written(buffer: Tensor, x: Tensor, dim: int, start: int) -> Tensor:
    """`buffer` with `x` at `start`. It is a copy if autograd may hold on to the earlier steps."""
    if torch.is_grad_enabled() or buffer.requires_grad:
        buffer = buffer.clone()
    buffer.narrow(dim, start, x.shape[dim]).copy_(x)
    return buffer
