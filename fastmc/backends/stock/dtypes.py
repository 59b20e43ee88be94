"""Torch's kernels want every operand in one dtype, where ours take float32 weights beside half-precision data."""

from typing import Any, TypeVar

import torch
from torch import Tensor

from fastmc.backends.calls import dtype_of

_Call = TypeVar("_Call")


def in_one_dtype(call: _Call) -> _Call:
    """`call` with each floating tensor in the call's dtype."""
    fields: Any = call
    dtype = dtype_of(call)
    cast: _Call = fields._make([x.to(dtype) if _differs(x, dtype) else x for x in fields])
    return cast


def _differs(x: object, dtype: torch.dtype) -> bool:
    return isinstance(x, Tensor) and x.dtype != dtype and x.is_floating_point()
