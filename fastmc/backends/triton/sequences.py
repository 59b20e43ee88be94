"""Builds the `Sequences` and `Directions` through which the recurrent kernels address tensors."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastmc._kernels.sequences import Directions, Sequences
from fastmc._kernels.tiles import STRIDE_SCALE
from fastmc.backends.triton.launch import cdiv, dense

_VECTOR = 8  # elements in the widest load


def _strides(x: Tensor) -> list[int]:
    """The strides of all dimensions but the last. A dimension of size 1 gets stride 0, so that it broadcasts."""
    return [stride if size > 1 else 0 for size, stride in zip(x.shape[:-1], x.stride()[:-1], strict=True)]


def _is_addressable(x: Tensor) -> bool:
    width = x.shape[-1]
    aligned = all(stride % math.gcd(width, _VECTOR) == 0 for stride in _strides(x))
    return x.numel() == 0 or (aligned and (width == 1 or x.stride(-1) == 1))


def addressable(x: Tensor) -> Tensor:
    """`x`, or a copy if `sequences` cannot take its layout or its alignment would cause a recompilation."""
    return x if _is_addressable(x) and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)


def sequences(x: Tensor) -> Sequences:
    """Wrap `x` [runs,B,T,*], or [B,T,*] for all runs. It must be contiguous, or from `addressable` or `padded_rows`."""
    assert _is_addressable(x), (x.shape, x.stride())
    strides = [0] * (4 - x.dim()) + _strides(x)
    return Sequences(x, *(stride * STRIDE_SCALE.value for stride in strides))


def optional_sequences(x: Tensor | None) -> Sequences | None:
    return None if x is None else sequences(x)


def padded_rows(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """Allocate `shape` with its last dimension rounded up, so that `sequences` can take any range of its columns."""
    return like.new_empty((*shape[:-1], cdiv(shape[-1], _VECTOR) * _VECTOR), dtype=dtype)


def with_common_dtype(tensors: Sequence[Tensor | None]) -> list[Any]:
    """A parameter of each direction in one dtype, with zeros if only one direction has it.

    A kernel chooses between the directions' pointers at run time, so they must have the same type.
    """
    present = [x for x in tensors if x is not None]
    if not present:
        return list(tensors)
    dtype = present[0].dtype if present[0].dtype == present[-1].dtype else torch.float32
    return [torch.zeros_like(present[0]) if x is None else x.to(dtype) for x in tensors]


def directions(tensors: Sequence[Tensor | None]) -> Directions:
    """Wrap a parameter of one direction or two."""
    forward, *reverse = map(dense, with_common_dtype(tensors))
    return Directions(forward, reverse[0] if reverse else None)
