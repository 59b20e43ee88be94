"""The masked online softmax. NaN survives in its sums, though a GPU's maximum drops it."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastmc._kernels.tiles import Rows, load_entries, store_entries

LOWEST = tl.constexpr(-3.4028234663852886e38)  # finite, so that an empty softmax never takes inf - inf


class Normaliser(NamedTuple):
    """A softmax weight is exp(score - row_max) * scale. These are tiles, or dense float32 tensors of them."""

    row_max: Any
    scale: Any  # 0 where there is nothing to attend to


@triton.jit
def advance(
    row_max: tl.tensor, scores: tl.tensor, allowed: tl.tensor, AXIS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The new maximum, the factor for what was summed under the old one, and the tile's unnormalised weights."""
    higher = tl.maximum(row_max, tl.max(tl.where(allowed, scores, LOWEST), AXIS))
    return higher, tl.exp(row_max - higher), tl.where(allowed, tl.exp(scores - tl.expand_dims(higher, AXIS)), 0.0)


@triton.jit
def reciprocal(total: tl.tensor) -> tl.tensor:
    return tl.where(total == 0, 0.0, 1 / total)


@triton.jit
def normalised(scores: tl.tensor, row_max: tl.tensor, scale: tl.tensor, allowed: tl.tensor) -> tl.tensor:
    # A huge score that another kernel recomputes can round to far above its own maximum.
    gap = scores - row_max
    return tl.where(allowed, tl.exp(tl.where(gap > 0, 0.0, gap)) * scale, 0.0)


@triton.jit
def load_normaliser(saved: Normaliser, rows: Rows) -> Normaliser:
    return Normaliser(load_entries(saved.row_max, rows), load_entries(saved.scale, rows))


@triton.jit
def store_normaliser(saved: Normaliser, rows: Rows, row_max: tl.tensor, scale: tl.tensor) -> None:
    store_entries(saved.row_max, rows, row_max)
    store_entries(saved.scale, rows, scale)
