"""Tensors as the recurrent kernels address them."""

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
    """Those of all dimensions but the last. A dimension with one entry gets 0, which repeats that entry."""
    return [stride if size > 1 else 0 for size, stride in zip(x.shape[:-1], x.stride()[:-1], strict=True)]


def _addressable(x: Tensor) -> bool:
    width = x.shape[-1]
    aligned = all(stride % math.gcd(width, _VECTOR) == 0 for stride in _strides(x))
    return x.numel() == 0 or (aligned and (width == 1 or x.stride(-1) == 1))


def readable(x: Tensor) -> Tensor:
    """`x`, or a copy if its layout does not suit `sequences` or would cause a compilation."""
    return x if _addressable(x) and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)


def sequences(x: Tensor) -> Sequences:
    """`x` [runs,B,T,*], or [B,T,*] for every run alike. It must be dense, `readable` or from `padded_rows`."""
    assert _addressable(x), (x.shape, x.stride())
    strides = [0] * (4 - x.dim()) + _strides(x)
    return Sequences(x, *(stride * STRIDE_SCALE.value for stride in strides))


def optional_sequences(x: Tensor | None) -> Sequences | None:
    return None if x is None else sequences(x)


def padded_rows(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """An empty tensor with rows of at least `shape[-1]`, so long that any range of its columns is addressable."""
    return like.new_empty((*shape[:-1], cdiv(shape[-1], _VECTOR) * _VECTOR), dtype=dtype)


def of_one_type(tensors: Sequence[Tensor | None]) -> list[Any]:
    """A parameter of each direction. A kernel picks one by its address, so they must all be there, in one dtype."""
    given = [x for x in tensors if x is not None]
    if not given:
        return list(tensors)
    dtype = given[0].dtype if given[0].dtype == given[-1].dtype else torch.float32
    return [torch.zeros_like(given[0]) if x is None else x.to(dtype) for x in tensors]


def directions(tensors: Sequence[Tensor | None]) -> Directions:
    """A parameter of one direction or two."""
    onward, *reverse = map(dense, of_one_type(tensors))
    return Directions(onward, reverse[0] if reverse else None)
