"""Casts for torch's kernels, which need one dtype. Our calls may hold float32 weights beside half-precision data."""

from typing import Any, TypeVar

import torch
from torch import Tensor

from fastmc.backends.calls import dtype_of

_Call = TypeVar("_Call")


def in_one_dtype(call: _Call, dtype: torch.dtype | None = None) -> _Call:
    """Return `call` with each floating tensor cast to `dtype`, which by default is the call's."""
    fields: Any = call
    cast: _Call = fields._make([_cast(x, dtype or dtype_of(call)) for x in fields])
    return cast


def _cast(x: Any, dtype: torch.dtype) -> Any:
    if isinstance(x, tuple):
        return tuple([_cast(y, dtype) for y in x])
    return x.to(dtype) if isinstance(x, Tensor) and x.dtype != dtype and x.is_floating_point() else x
