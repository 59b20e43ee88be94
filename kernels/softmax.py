"""The masked online softmax.

A GPU's maximum ignores NaN, so a NaN score shows in the sum of the exponentials, but not in the running maximum.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastmc._kernels.tiles import Rows, load_per_row, store_per_row

LOWEST = tl.constexpr(-3.4028234663852886e38)  # the lowest float32; -inf would give NaN in an empty softmax


class SoftmaxStats(NamedTuple):
    """The statistics that give a softmax weight as exp(score - row_max) * scale.

    The fields are either tiles or the contiguous float32 tensors that store them.
    """

    row_max: Any
    scale: Any  # 1 / the sum of the exponentials, or 0 where there is nothing to attend to


@triton.jit
def online_softmax_step(
    row_max: tl.tensor, scores: tl.tensor, allowed: tl.tensor, AXIS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Take one more tile of scores into a running softmax along AXIS.

    Returns the new maximum, the factor that rescales sums taken under the old one, and the tile's unnormalised weights.
    """
    new_max = tl.maximum(row_max, tl.max(tl.where(allowed, scores, LOWEST), AXIS))
    return new_max, tl.exp(row_max - new_max), tl.where(allowed, tl.exp(scores - tl.expand_dims(new_max, AXIS)), 0.0)


@triton.jit
def reciprocal_or_zero(total: tl.tensor) -> tl.tensor:
    return tl.where(total == 0, 0.0, 1 / total)


@triton.jit
def softmax_weights(scores: tl.tensor, row_max: tl.tensor, scale: tl.tensor, allowed: tl.tensor) -> tl.tensor:
    # A huge score that is recomputed in another order can round to far above the saved maximum, so the gap is clamped.
    gap = scores - row_max
    return tl.where(allowed, tl.exp(tl.where(gap > 0, 0.0, gap)) * scale, 0.0)


@triton.jit
def load_stats(saved: SoftmaxStats, rows: Rows) -> SoftmaxStats:
    return SoftmaxStats(load_per_row(saved.row_max, rows), load_per_row(saved.scale, rows))


@triton.jit
def store_stats(saved: SoftmaxStats, rows: Rows, row_max: tl.tensor, scale: tl.tensor) -> None:
    store_per_row(saved.row_max, rows, row_max)
    store_per_row(saved.scale, rows, scale)
