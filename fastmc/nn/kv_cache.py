"""A cache of an attention layer's keys and values, for decoding one step at a time."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastmc import tracing
from fastmc.nn.step_buffer import StepBuffer
from fastmc.reference.masks import kept
from fastmc.runtime.arguments import Arguments, check_positive


class Contents(NamedTuple):
    """Everything that a cache holds. An update replaces it in one assignment, so a call that raises changes nothing."""

    # The number of steps, stored as the first size of an empty tensor [steps,0]. `torch.compile` would treat an integer
    # attribute as a constant and recompile at every step, but it lets a tensor's size vary.
    counter: Tensor
    keys: StepBuffer  # [B,*,steps,d]
    values: StepBuffer
    kept: StepBuffer | None  # bool [B,steps,1], or None until a step comes with a mask


def _counter(steps: int) -> Tensor:
    return torch.empty((steps, 0), device="cpu")


class KVCache:
    """The keys and values that one attention layer has seen so far, for incremental decoding.

    Pass it to `MultiheadAttention` as `cache=`, or call `append` and then `fastmc.masked_attention` yourself. It is not
    a `torch.nn.Module`: make one for each layer and each decoding. It takes its batch size, widths, dtype and device
    from the first steps that are appended.

    Padded steps stay in place, and a mask records which steps each sample kept. So attending to the cache equals
    attending to all the appended steps at once, and no method has to read a value back from a GPU.

    Memory grows with the number of steps appended, not with the capacity. Each step may be appended in any gradient
    mode, and gradients flow as they would through `torch.cat`.

    Args:
        capacity: The largest number of steps that the cache may hold, padded ones included.

    Example:
        >>> import torch
        >>> import fastmc
        >>> attention, cache = fastmc.nn.MultiheadAttention(8, 2, batch_first=True), fastmc.nn.KVCache(capacity=32)
        >>> for x in (torch.randn(2, 5, 8), torch.randn(2, 1, 8)):  # a prompt, and then one more step
        ...     output, _ = attention(x, x, x, need_weights=False, is_causal=True, cache=cache)
        >>> cache
        KVCache(capacity=32, steps=6)
    """

    def __init__(self, capacity: int) -> None:
        capacity = check_positive("KVCache", "capacity", capacity)
        self._capacity = capacity
        self.reset()

    def reset(self) -> None:
        """Empty the cache. The next batch may have any size.

        Example:
            >>> import torch
            >>> import fastmc
            >>> cache, x = fastmc.nn.KVCache(capacity=8), torch.randn(2, 4, 3, 16)
            >>> _ = cache.append(x, x)
            >>> cache.reset()
            >>> cache.steps
            0
        """
        self._contents: Contents | None = None

    @property
    def capacity(self) -> int:
        """The largest number of steps that the cache may hold, padded ones included."""
        return self._capacity

    @property
    def steps(self) -> int:
        """The number of steps that have been appended, padded ones included."""
        return 0 if self._contents is None else self._contents.counter.shape[0]

    @property
    def lengths(self) -> Tensor:
        """The number of kept steps in each sample, as int64 `[B]`. An empty cache raises `ValueError`."""
        keys, _, mask = self.read()
        return keys.new_full(keys.shape[:1], self.steps, dtype=torch.int64) if mask is None else mask.sum(1)

    def read(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return all the cached steps, as the `key`, `value` and `key_mask` of `fastmc.masked_attention`.

        Returns:
            The keys, `[B,heads,steps,d]`; the values, `[B,heads,steps,dv]`; and a bool `[B,steps]` mask where True
            keeps a step, or None if no step came with a mask. They share the cache's memory, so do not change them.

        Raises:
            ValueError: The cache is empty.

        Example:
            >>> import torch
            >>> import fastmc
            >>> cache, x = fastmc.nn.KVCache(capacity=8), torch.randn(2, 4, 3, 16)
            >>> _ = cache.append(x, x)
            >>> keys, values, mask = cache.read()
            >>> keys.shape, mask
            (torch.Size([2, 4, 3, 16]), None)
        """
        if self._contents is None:
            raise ValueError("KVCache: the cache is empty: append keys and values first")
        counter, keys, values, flags = self._contents
        steps = counter.shape[0]
        return keys.read(steps), values.read(steps), None if flags is None else flags.read(steps).squeeze(2)

    def append(self, key: Tensor, value: Tensor, *, mask: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor | None]:
        """Add the keys and values of new steps. A call that raises leaves the cache unchanged.

        Args:
            key: The new keys, `[B,heads,L,d]`, or `[B,L,d]` for one head.
            value: The new values, `[B,heads,L,dv]` or `[B,L,dv]`.
            mask: Either a bool or integer `[B,L]` mask, where nonzero keeps a new step, or integer lengths `[B]`.

        Returns:
            The keys, values and mask of all the steps so far, as from `read`.

        Raises:
            TypeError: The new steps have another dtype than the cached ones.
            ValueError: The new steps exceed the capacity, or differ from the cached ones in their other sizes or their
                device.
            NotImplementedError: `torch.jit.trace` or an ONNX exporter is recording the call.

        Example:
            >>> import torch
            >>> import fastmc
            >>> cache, x = fastmc.nn.KVCache(capacity=8), torch.randn(2, 4, 3, 16)
            >>> keys, values, mask = cache.append(x, x, mask=torch.tensor([3, 1]))
            >>> mask.tolist()
            [[True, True, True], [True, False, False]]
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
        new_kept = None if mask is None else kept(mask, key, "KVCache: mask", -2)
        if start + count > self._capacity:
            raise ValueError(
                f"KVCache: {count} more steps do not fit: it holds {start}, and its capacity is {self._capacity}"
            )
        if self._contents is None:
            keys, values, flags = _empty_buffer(key), _empty_buffer(value), None
        else:
            _, keys, values, flags = self._contents
            _check_matches_cache("key", key, keys.storage)
            _check_matches_cache("value", value, values.storage)

        if flags is None and new_kept is not None:  # this is the first mask, so all the earlier steps were kept
            flags = StepBuffer(new_kept.new_ones((batch, start, 1)))
        if flags is not None:
            new_flags = flags.storage.new_ones((batch, count, 1)) if new_kept is None else new_kept.unsqueeze(2)
            flags = flags.extended(start, new_flags, self._capacity)
        keys, values = keys.extended(start, key, self._capacity), values.extended(start, value, self._capacity)
        self._contents = Contents(_counter(start + count), keys, values, flags)
        return self.read()

    def reorder(self, index: Tensor) -> None:
        """Make each sample `i` a copy of sample `index[i]`, as beam search needs.

        Args:
            index: An int64 or int32 tensor of one dimension. Its length is the new batch size.

        Raises:
            TypeError: `index` is not such an integer tensor.
            ValueError: The cache is empty, `index` does not have one dimension, or it is on the CPU and names a sample
                that does not exist.

        Example:
            >>> import torch
            >>> import fastmc
            >>> cache, x = fastmc.nn.KVCache(capacity=8), torch.randn(2, 4, 3, 16)
            >>> _ = cache.append(x, x, mask=torch.tensor([3, 1]))
            >>> cache.reorder(torch.tensor([1, 1, 0]))
            >>> cache.lengths
            tensor([1, 1, 3])
        """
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
        self._replace_contents(keys.index_select(0, index), values.index_select(0, index), mask)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._capacity, self._contents = state["_capacity"], state.get("_contents")
        if state.get("_buffers"):  # pickled by release 0.1.0
            flags = None if state["_kept"] is None else StepBuffer(state["_kept"].unsqueeze(2))
            keys, values = (StepBuffer(x.detach()) for x in state["_buffers"])
            self._contents = Contents(_counter(state["_steps"]), keys, values, flags)

    def __copy__(self) -> "KVCache":
        """Return a cache with the same steps. Appending to either one does not affect the other."""
        fork = KVCache(self._capacity)
        if self._contents is not None:
            fork._replace_contents(*self.read())
        return fork

    def _replace_contents(self, keys: Tensor, values: Tensor, mask: Tensor | None) -> None:
        flags = None if mask is None else StepBuffer.from_steps(mask.unsqueeze(2))
        self._contents = Contents(
            _counter(keys.shape[-2]), StepBuffer.from_steps(keys), StepBuffer.from_steps(values), flags
        )

    def __repr__(self) -> str:
        return f"KVCache(capacity={self._capacity}, steps={self.steps})"


def _check_matches_cache(name: str, x: Tensor, buffer: Tensor) -> None:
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
