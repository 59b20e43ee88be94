"""Comparing the results of two runs on a user's own inputs, one without the swaps and one with them.

The tolerances are looser than the probe's, since these runs have the model's own precision and depth.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastmc.private import tree_leaves
from fastmc.runtime.comparing import worst_error


class Tolerance(NamedTuple):
    """The relative errors that are allowed.

    Gradients are compared by norm, because rounding can flip a ReLU and so change a few entries by a large amount.
    """

    values: float  # The largest error, as a fraction of the tensor's largest value.
    gradients: float  # The norm of the error, as a fraction of the gradient's norm.


FULL = Tolerance(values=1e-3, gradients=1e-2)
TF32 = Tolerance(values=1e-2, gradients=5e-2)
HALF = Tolerance(values=5e-2, gradients=2e-1)


def tolerance_for(tensors: Iterable[Tensor], autocast: bool) -> Tolerance:
    floats = [x for x in tensors if x.is_floating_point()]
    if autocast or any(x.element_size() < 4 for x in floats):
        return HALF
    return FULL if all(x.is_cpu for x in floats) else TF32  # cuDNN's recurrences use TF32 by default.


def values_in(result: Any) -> list[Any]:
    """Copies of the tensors, numbers and strings in `result`. Other objects are not compared."""
    values: list[Any] = []
    for x in tree_leaves(result):
        if isinstance(x, Tensor):
            values.append(dense(x).clone())
        elif isinstance(x, (int, float, np.number, np.ndarray)) and np.asarray(x).dtype.kind in "biuf":
            values.append(torch.from_numpy(np.array(x)))
        elif isinstance(x, str):
            values.append(x)
        elif isinstance(x, torch.distributions.Distribution):
            values += values_in(vars(x))
        elif dataclasses.is_dataclass(x) and not isinstance(x, type):
            values += values_in([getattr(x, field.name) for field in dataclasses.fields(x)])
    return values


def dense(x: Tensor) -> Tensor:
    """`x` as an ordinary detached tensor, even if it is nested or sparse."""
    x = x.detach()
    return torch.cat([part.flatten() for part in x.unbind()]) if x.is_nested else x.to_dense()


def without_padding(x: Tensor, masks: Sequence[Tensor]) -> Tensor:
    """`x` with zeros in the padding of each mask [B,T] that fits its leading dimensions: [B,T], [T,B] or [B*T]."""
    for mask in masks:
        for layout in (mask, mask.transpose(0, -1), mask.flatten()):
            if x.shape[: layout.dim()] == layout.shape:
                x = x.masked_fill(~layout.to(x.device)[(..., *[None] * (x.dim() - layout.dim()))], 0)
                break
    return x


def values_differ(old: list[Any], new: list[Any], masks: Sequence[Tensor], tolerance: Tolerance) -> str | None:
    """How two lists from `values_in` differ, as the end of a sentence, or None if they agree.

    A tensor that fits one of `masks` is compared only at that mask's kept positions.
    """
    if list(map(_description, old)) != list(map(_description, new)):
        return "differ in shape, type or text"
    for expected, got in zip(old, new, strict=True):
        if isinstance(expected, Tensor) and expected.numel():
            error = worst_error([without_padding(got, masks)], [without_padding(expected, masks)])
            if error.relative > (tolerance.values if expected.is_floating_point() or expected.is_complex() else 0):
                return f"differ by {error.absolute:.2g}"
    return None


def gradients_differ(
    old: Sequence[Tensor | None], new: Sequence[Tensor | None], tolerance: Tolerance, floor: float = 0.0
) -> str | None:
    """How two lists of gradients differ, as the end of a sentence, or None if they agree.

    A missing gradient counts as zeros. A gradient whose norm is below `floor` gets the tolerance of one of that norm.
    """
    pairs: list[Any] = [(x, y) for x, y in zip(old, new, strict=True) if x is not None or y is not None]
    expected, got = (
        [torch.zeros_like(dense(y)) if x is None else dense(x) for x, y in side]
        for side in (pairs, [x[::-1] for x in pairs])
    )
    error = worst_error(got, expected, norm=2, floor=floor, pooled=True)
    return f"differ by {error.absolute:.2g} in norm" if error.relative > tolerance.gradients else None


def _description(x: Any) -> Any:
    """What must be exactly equal in two results: a tensor's shape, dtype and device, or the whole of a string."""
    return (x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x
