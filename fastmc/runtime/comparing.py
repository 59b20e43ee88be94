"""The one way to compare results, for the probes, `patch(example=...)`, `fastmc check` and the benchmarks."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# The error bound: a multiple of plain PyTorch's own error in the same dtype, plus a few units in the last place.
OUTPUT_FACTOR, GRADIENT_FACTOR, _ULPS = 2, 3, 4


class Error(NamedTuple):
    relative: float
    absolute: float


def _error_and_size(got: Tensor, expected: Tensor, norm: float = math.inf) -> tuple[float, float]:
    """The norms of the difference and of `expected`. Where that is NaN any value will do. Elsewhere NaN will not."""
    if expected.numel() == 0:
        return 0.0, 0.0
    excused = (expected == got) | expected.isnan()
    expected, got = (x.detach().to(torch.promote_types(x.dtype, torch.float32)) for x in (expected, got))
    error = (expected - got).abs().masked_fill(excused, 0).nan_to_num(math.inf, math.inf)
    return float(error.norm(norm)), float(expected.abs().nan_to_num(0, 0).norm(norm))


def worst_error(
    got: Sequence[Tensor],
    expected: Sequence[Tensor],
    *,
    norm: float = math.inf,
    floor: float = 0.0,
    pooled: bool = False,
) -> Error:
    """The error of the pair of tensors that differs most, relative to the size of the expected one, or to `floor`.

    A gradient that cancels exactly comes out as rounding noise, in proportion to the other gradients. With `pooled`, no
    tensor therefore counts as smaller than a hundredth of the largest.
    """
    pairs = [_error_and_size(x, y, norm) for x, y in zip(got, expected, strict=True)]
    floor = max([floor, math.ulp(0.0), *(0.01 * size for _, size in pairs if pooled)])
    return max((Error(error / max(size, floor), error) for error, size in pairs), default=Error(0.0, 0.0))


def share_of_bound(got: Tensor, plain: Tensor, exact: Tensor, factor: float) -> float:
    """The error of `got` against `exact`, as a fraction of the bound that plain PyTorch's result `plain` sets."""
    (error, size), (plain_error, _) = _error_and_size(got, exact), _error_and_size(plain, exact)
    return error / (factor * plain_error + _ULPS * torch.finfo(got.dtype).eps * max(size, 1.0))
