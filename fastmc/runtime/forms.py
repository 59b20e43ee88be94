"""Runs a call on the two backends that are ordinary PyTorch code, which autograd differentiates by itself."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from fastmc import private
from fastmc.backends.calls import dtype_of
from fastmc.backends.packed import run_padded
from fastmc.backends.stock.dtypes import in_one_dtype
from fastmc.runtime.arguments import autocast_dtype
from fastmc.runtime.launching import with_masks_copied
from fastmc.runtime.record import OpRecord

_HALVES = (torch.float16, torch.bfloat16)
_Result = TypeVar("_Result")


def without_autocast(x: Tensor, function: Callable[..., _Result], *args: Any) -> _Result:
    """Call `function` with autocast turned off for the device of `x`."""
    if autocast_dtype(x) is None:
        return function(*args)
    with private.autocast_off(x.device):
        return function(*args)


def safe_to_save(op: OpRecord, call: Any) -> Any:
    """Return the call with its masks copied, if autograd may save them for backward."""
    if not torch.is_grad_enabled() or torch.compiler.is_compiling() or private.is_transformed(call):
        return call
    return op.call_type._make(with_masks_copied(call, op.mask_positions))


def run_reference(op: OpRecord, call: Any) -> list[Tensor]:
    """Run the reference in at least float32, and cast its outputs to the call's dtype."""
    if getattr(call, "packed_batch", 0):
        return run_padded(partial(run_reference, op), call)
    dtype = dtype_of(call)
    widened = in_one_dtype(safe_to_save(op, call), torch.float32 if dtype in _HALVES else dtype)
    return [y.to(dtype) for y in without_autocast(call[0], op.reference, widened)]


def run_stock(op: OpRecord, call: Any) -> list[Tensor]:
    """The caller has made the call `safe_to_save`, if that is needed."""
    return op.stock(call) if op.stock_obeys_autocast else without_autocast(call[0], op.stock, call)
