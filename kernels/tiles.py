"""Addressing, padding masks and arithmetic that every kernel shares."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

# Triton compiles anew when an integer in a tuple becomes 1 or a multiple of 16, whatever
# `do_not_specialize` says. A sample's stride depends on the length, so it travels multiplied by 16.
STRIDE_SCALE = tl.constexpr(16)


class View(NamedTuple):
    """A tensor [samples, rows, blocks * width], in which each sample is contiguous.

    Its address is a multiple of 16 bytes, and the samples' stride is a multiple of gcd(width, 8). The rows'
    stride is known at compile time, so one pointer serves all the rows that a thread touches.
    """

    data: Any
    sample_stride: Any  # times STRIDE_SCALE


class Rows(NamedTuple):
    """A tile of one sample's rows. Loads read the kept rows, and stores write all that exist."""

    sample: Any  # int64
    start: Any
    positions: Any  # [R], counting from `start`
    kept: Any  # [R]
    length: Any


@triton.jit
def zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr = None) -> tl.tensor:
    """Float32. Triton 3.6 takes a plan's fields as arguments, but not in a tuple."""
    return tl.zeros((ROWS,) if COLUMNS is None else (ROWS, COLUMNS), tl.float32)


@triton.jit
def split_index(index: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Grids have one axis, since the others stop at 65,535. This peels off the fastest coordinate."""
    return index // count, index % count


@triton.jit
def is_kept(mask: tl.tensor, sample: tl.tensor, position: tl.tensor, length: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """`wanted`, less the padding. `mask` is None, dense flags [B,T], or int64 lengths [B] of any range."""
    kept = wanted
    if mask is not None:
        if mask.dtype.element_ty == tl.int64:
            kept = wanted & (position < tl.load(mask + sample))
        else:
            kept = tl.load(mask + sample * length + position, wanted, other=0) != 0
    return kept


@triton.jit
def select(mask: tl.tensor, sample: tl.tensor, start: tl.tensor, length: tl.tensor, SIZE: tl.constexpr) -> Rows:
    positions = start + tl.arange(0, SIZE)
    sample = sample.to(tl.int64)
    return Rows(
        sample,
        tl.cast(start, tl.int64),
        positions,
        is_kept(mask, sample, positions, length, positions < length),
        length,
    )


@triton.jit
def row_start(
    view: View, sample: tl.tensor, position: tl.tensor, WIDTH: tl.constexpr, BLOCKS: tl.constexpr = 1
) -> tl.tensor:
    # Dividing and multiplying shows the compiler the alignment, which gives vector loads.
    ALIGN: tl.constexpr = (WIDTH | 8) & -(WIDTH | 8)
    sample_stride = (view.sample_stride // (STRIDE_SCALE * ALIGN)).to(tl.int64)
    return view.data + (sample * sample_stride * ALIGN + tl.cast(position, tl.int64) * (BLOCKS * WIDTH))


@triton.jit
def _row_starts(view: View, rows: Rows, WIDTH: tl.constexpr, block: tl.tensor, BLOCKS: tl.constexpr) -> tl.tensor:
    first = row_start(view, rows.sample, rows.start, WIDTH, BLOCKS) + block * WIDTH
    return first + tl.arange(0, rows.positions.shape[0]) * (BLOCKS * WIDTH)


@triton.jit
def of_sample(rows: Rows, sample: tl.tensor) -> Rows:
    return Rows(sample, rows.start, rows.positions, rows.kept, rows.length)


@triton.jit
def load_at(starts: tl.tensor, wanted: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """[R,C] from the rows that begin at `starts`, with zeros elsewhere."""
    return tl.load(starts[:, None] + columns[None, :], wanted[:, None] & (columns < WIDTH)[None, :], other=0.0)


@triton.jit
def store_at(starts: tl.tensor, wanted: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, tile: tl.tensor) -> None:
    tl.store(starts[:, None] + columns[None, :], tile, wanted[:, None] & (columns < WIDTH)[None, :])


@triton.jit
def load(
    view: View, rows: Rows, columns: tl.tensor, WIDTH: tl.constexpr, block: tl.tensor = 0, BLOCKS: tl.constexpr = 1
) -> tl.tensor:
    return load_at(_row_starts(view, rows, WIDTH, block, BLOCKS), rows.kept, columns, WIDTH)


@triton.jit
def store(
    view: View,
    rows: Rows,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    tile: tl.tensor,
    block: tl.tensor = 0,
    BLOCKS: tl.constexpr = 1,
) -> None:
    starts = _row_starts(view, rows, WIDTH, block, BLOCKS)
    store_at(starts, rows.positions < rows.length, columns, WIDTH, tile)


@triton.jit
def accumulate(
    view: View, rows: Rows, columns: tl.tensor, WIDTH: tl.constexpr, tile: tl.tensor, started: tl.tensor
) -> None:
    """Store `tile`, or once `started` add it. The rows must be this program's alone, with a barrier between visits."""
    starts, exists = _row_starts(view, rows, WIDTH, 0, 1), rows.positions < rows.length
    if started:
        tile += load_at(starts, exists, columns, WIDTH)
    store_at(starts, exists, columns, WIDTH, tile)


@triton.jit
def load_vector(start: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Float32 [1,C]."""
    return tl.load(start + columns[None, :], (columns < WIDTH)[None, :], other=0.0).to(tl.float32)


@triton.jit
def load_entries(dense: tl.tensor, rows: Rows) -> tl.tensor:
    """[R] from a tensor [B,T]."""
    return tl.load(dense + rows.sample * rows.length + rows.positions, rows.kept, other=0)


@triton.jit
def store_entries(dense: tl.tensor, rows: Rows, entries: tl.tensor) -> None:
    tl.store(dense + rows.sample * rows.length + rows.positions, entries, rows.positions < rows.length)


@triton.jit
def product(left: tl.tensor, right: tl.tensor, total: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """`total + left @ right` in float32, with `left` rounded to the dtype of `right`. `total` may be None."""
    return tl.dot(left.to(right.dtype), right, total, input_precision=PLAN.precision)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1
