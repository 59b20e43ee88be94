"""The operations of a traced cell that Triton lacks, or has with other rules for NaN or a larger error than torch's.

`scan_traced.py` describes the tiles. Nothing here uses libdevice, which Triton's interpreter cannot run.
"""

import triton
import triton.language as tl

from fastmc._kernels.sequences import column_tile, run_time_bound


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where((a > b) | (a != a), a, b)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where((a < b) | (a != a), a, b)


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    """Near 0, where the subtraction would lose digits, this is the Taylor series."""
    series = 1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040 + x * (1 / 40320))))
    return tl.where(tl.abs(x) < 0.5, x + x * x * (1 / 2 + x * (1 / 6 + x * series)), tl.exp(x) - 1)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """The factor undoes the rounding of 1 + x."""
    rounded = 1 + x
    return tl.where(rounded == 1, x, tl.log(rounded) * tl.where(x < 1, x / (rounded - 1), 1.0))


@triton.jit
def logsigmoid(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, x, 0.0) - log1p(tl.exp(-tl.abs(x)))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Unlike `tiles.tanh`, this has a small relative error near 0, which a norm after it would magnify."""
    decay = expm1(-2 * tl.abs(x))
    return tl.where(x < 0, decay, -decay) / (decay + 2)


@triton.jit
def round_to_even(x: tl.tensor) -> tl.tensor:
    """From 2**23 on, every float32 is an integer, so adding that much rounds."""
    rounded = (tl.abs(x) + 8388608.0) - 8388608.0
    return tl.where(tl.abs(x) < 8388608.0, tl.where(x < 0, -rounded, rounded), x)


@triton.jit
def _largest(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """`tl.max` skips NaN, and torch does not. The sum is NaN if any entry is, and otherwise 0."""
    return tl.max(tl.where(x == x, x, 0.0), AXIS) + tl.sum(tl.where(x == x, 0.0, x), AXIS)


@triton.jit
def row_sum(tile: tl.tensor, WIDTH: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """The mask is one that the compiler cannot remove.

    Without it, each thread would fuse its own last multiplication with the first addition. Threads that should hold
    the same sum would then round differently, and the result would depend on which of them stored it last.
    """
    return tl.sum(tl.where(column_tile(0, SIZE) < run_time_bound(WIDTH), tile, 0.0), 1)[:, None]


@triton.jit
def row_max(tile: tl.tensor, WIDTH: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    return _largest(tl.where(column_tile(0, SIZE) < WIDTH, tile, float("-inf")), 1)[:, None]


@triton.jit
def _matches(WIDTH: tl.constexpr, keys: tl.tensor, result_keys: tl.tensor) -> tl.tensor:
    """A row for each column of the result, which says which of the WIDTH columns of a tile have its key."""
    return (keys == tl.trans(result_keys)) & (column_tile(0, keys.shape[1]) < WIDTH)


@triton.jit
def matching_sum(tile: tl.tensor, WIDTH: tl.constexpr, keys: tl.tensor, result_keys: tl.tensor) -> tl.tensor:
    """Each column of the result is the sum of the columns with its key. So this can also repeat or reorder them."""
    return tl.sum(tl.where(_matches(WIDTH, keys, result_keys), tile, 0.0), 1)[None, :]


@triton.jit
def matching_max(tile: tl.tensor, WIDTH: tl.constexpr, keys: tl.tensor, result_keys: tl.tensor) -> tl.tensor:
    return _largest(tl.where(_matches(WIDTH, keys, result_keys), tile, float("-inf")), 1)[None, :]
