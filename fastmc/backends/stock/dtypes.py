"""Casts for torch's kernels, which need one dtype. Our calls may hold float32 weights beside half-precision data."""

from typing import Any, TypeVar

import torch
from torch import Tensor

from fastmc.backends.calls import dtype_of

_Call = TypeVar("_Call")


def in_one_dtype(call: _Call) -> _Call:
    """Return `call` with each floating tensor cast to the call's dtype."""
    fields: Any = call
    dtype = dtype_of(call)
    cast: _Call = fields._make([x.to(dtype) if _needs_cast(x, dtype) else x for x in fields])
    return cast


def _needs_cast(x: object, dtype: torch.dtype) -> bool:
    return isinstance(x, Tensor) and x.dtype != dtype and x.is_floating_point()
