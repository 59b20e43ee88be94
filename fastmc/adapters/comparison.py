"""Whether two runs on a user's own inputs agree.

The bounds are looser than the probe's, since these runs have the model's own precision and depth.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastmc.private import tree_leaves


class Tolerance(NamedTuple):
    values: float  # for the largest error, as a share of the tensor's largest value
    gradients: float  # for the error's norm, since rounding can tip a ReLU and so move a few entries a long way


FULL, TF32, HALF = Tolerance(1e-3, 1e-2), Tolerance(1e-2, 5e-2), Tolerance(5e-2, 2e-1)


def tolerance_for(tensors: Iterable[Tensor], autocast: bool) -> Tolerance:
    floats = [x for x in tensors if x.is_floating_point()]
    if autocast or any(x.element_size() < 4 for x in floats):
        return HALF
    return FULL if all(x.is_cpu for x in floats) else TF32  # cuDNN's recurrences use TF32 by default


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
    x = x.detach()
    return torch.cat([part.flatten() for part in x.unbind()]) if x.is_nested else x.to_dense()


def without_padding(x: Tensor, masks: Sequence[Tensor]) -> Tensor:
    """`x` with zeros in the padding of each mask that its leading dimensions fit: [B,T], [T,B] or [B*T]."""
    for mask in masks:
        for form in (mask, mask.transpose(0, -1), mask.flatten()):
            if x.shape[: form.dim()] == form.shape:
                x = x.masked_fill(~form.to(x.device)[(..., *[None] * (x.dim() - form.dim()))], 0)
                break
    return x


def values_differ(old: list[Any], new: list[Any], masks: Sequence[Tensor], tolerance: Tolerance) -> str | None:
    """How the values differ, as the end of a sentence, or None. `masks` give the positions that are not padding."""
    if list(map(_form, old)) != list(map(_form, new)):
        return "differ in shape, type or text"
    for theirs, ours in zip(old, new, strict=True):
        if isinstance(theirs, Tensor) and theirs.numel():
            error, size = _errors(without_padding(theirs, masks), without_padding(ours, masks))
            allowed = tolerance.values * size.max() if theirs.is_floating_point() or theirs.is_complex() else 0
            if not error.max() <= allowed:
                return f"differ by {float(error.max()):.2g}"
    return None


def gradients_differ(
    old: Sequence[Tensor | None], new: Sequence[Tensor | None], tolerance: Tolerance, floor: float = 0.0
) -> str | None:
    """Like `values_differ`. A gradient whose norm is below `floor` may err as much as one of that norm."""
    norms = []
    for pair in zip(old, new, strict=True):
        if present := [dense(x) for x in pair if x is not None]:
            theirs = torch.zeros_like(present[0]) if pair[0] is None else present[0]
            ours = torch.zeros_like(theirs) if pair[1] is None else present[-1]
            norms.append([float(x.norm()) for x in _errors(theirs, ours)])
    # A gradient that cancels exactly comes out as rounding noise, in proportion to the other gradients.
    floor = max([floor, *(0.01 * size for _, size in norms)])
    for error, size in norms:
        if not error <= tolerance.gradients * max(size, floor):
            return f"differ by {error:.2g} in norm"
    return None


def _form(x: Any) -> Any:
    return (x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x


def _errors(theirs: Tensor, ours: Tensor) -> tuple[Tensor, Tensor]:
    """The error and the size of each entry. Where the original gives NaN, any value will do."""
    excused = (theirs == ours) | theirs.isnan()
    theirs, ours = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in (theirs, ours))
    return (theirs - ours).abs().masked_fill(excused, 0), theirs.abs().nan_to_num(0, 0)
