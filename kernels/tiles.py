"""Loads, stores, padding masks and arithmetic that the kernels share.

Every kernel's last argument is META, a named tuple of its compile-time parameters: widths, tile sizes and options. In
the shapes, B is the batch size, T the sequence length, and [R,C] a tile of R rows and C columns.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

# Triton recompiles a kernel when an integer inside a tuple becomes 1 or a multiple of 16, whatever `do_not_specialize`
# says. Strides depend on the sequence length, so the host multiplies them by 16 and the kernel divides them again.
STRIDE_SCALE = tl.constexpr(16)


class View(NamedTuple):
    """A tensor [samples, rows, blocks * width], in which each sample is contiguous.

    Its address is a multiple of 16 bytes, and the stride between samples is a multiple of gcd(width, 8). The stride
    between rows is known at compile time, so a thread needs only one pointer for all its rows. Blocks are the parts of
    a concatenation.
    """

    data: Any
    sample_stride: Any  # times STRIDE_SCALE


class Rows(NamedTuple):
    """A tile of one sample's rows. Loads read only the kept rows, while stores also write the padded ones."""

    sample: Any  # int64
    start: Any  # int64: the position of the first row
    positions: Any  # [R]: start, start + 1, ...
    kept: Any  # bool [R]: whether the row is within the sequence and not masked
    length: Any  # the sequence length, padding included


@triton.jit
def zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr = None) -> tl.tensor:
    """A float32 tile of zeros. Triton 3.6 accepts META's fields as arguments, but not inside a shape tuple."""
    return tl.zeros((ROWS,) if COLUMNS is None else (ROWS, COLUMNS), tl.float32)


@triton.jit
def split_index(index: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Split a flat index into the remaining index and its fastest coordinate, which runs up to `count`.

    All grids have one axis, since CUDA limits the other two to 65,535 programs.
    """
    return index // count, index % count


@triton.jit
def is_kept(mask: tl.tensor, sample: tl.tensor, position: tl.tensor, length: tl.tensor, valid: tl.tensor) -> tl.tensor:
    """Which of the `valid` positions the padding mask keeps.

    `mask` is None, contiguous flags [B,T], or int64 lengths [B], which may be out of range.
    """
    kept = valid
    if mask is not None:
        if mask.dtype.element_ty == tl.int64:
            kept = valid & (position < tl.load(mask + sample))
        else:
            kept = tl.load(mask + sample * length + position, valid, other=0) != 0
    return kept


@triton.jit
def row_tile(mask: tl.tensor, sample: tl.tensor, start: tl.tensor, length: tl.tensor, SIZE: tl.constexpr) -> Rows:
    """The tile of SIZE rows from `start` on, with `mask` applied."""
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
    """The address of the row at `position`."""
    # Dividing the stride by ALIGN and multiplying it again proves the alignment, so the compiler emits vector loads.
    ALIGN: tl.constexpr = (WIDTH | 8) & -(WIDTH | 8)  # gcd(WIDTH, 8)
    sample_stride = (view.sample_stride // (STRIDE_SCALE * ALIGN)).to(tl.int64)
    return view.data + (sample * sample_stride * ALIGN + tl.cast(position, tl.int64) * (BLOCKS * WIDTH))


@triton.jit
def _row_starts(view: View, rows: Rows, WIDTH: tl.constexpr, block: tl.tensor, BLOCKS: tl.constexpr) -> tl.tensor:
    first = row_start(view, rows.sample, rows.start, WIDTH, BLOCKS) + block * WIDTH
    return first + tl.arange(0, rows.positions.shape[0]) * (BLOCKS * WIDTH)


@triton.jit
def with_sample(rows: Rows, sample: tl.tensor) -> Rows:
    return Rows(sample, rows.start, rows.positions, rows.kept, rows.length)


@triton.jit
def load_at(starts: tl.tensor, valid: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Load [R,C] from the rows at the addresses `starts`. Invalid rows and columns past WIDTH are zeros."""
    return tl.load(starts[:, None] + columns[None, :], valid[:, None] & (columns < WIDTH)[None, :], other=0.0)


@triton.jit
def store_at(starts: tl.tensor, valid: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, tile: tl.tensor) -> None:
    tl.store(starts[:, None] + columns[None, :], tile, valid[:, None] & (columns < WIDTH)[None, :])


@triton.jit
def load(
    view: View, rows: Rows, columns: tl.tensor, WIDTH: tl.constexpr, block: tl.tensor = 0, BLOCKS: tl.constexpr = 1
) -> tl.tensor:
    """Load [R,C] from block `block` of BLOCKS. Rows that are not kept are zeros."""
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
    view: View, rows: Rows, columns: tl.tensor, WIDTH: tl.constexpr, tile: tl.tensor, has_earlier: tl.tensor
) -> None:
    """Store `tile`, or add it to what is stored if `has_earlier` is true.

    No other program may touch these rows, and a barrier must separate two calls on the same rows.
    """
    starts, exists = _row_starts(view, rows, WIDTH, 0, 1), rows.positions < rows.length
    if has_earlier:
        tile += load_at(starts, exists, columns, WIDTH)
    store_at(starts, exists, columns, WIDTH, tile)


@triton.jit
def load_vector(start: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Load a float32 tile [1,C] of the vector at the address `start`."""
    return tl.load(start + columns[None, :], (columns < WIDTH)[None, :], other=0.0).to(tl.float32)


@triton.jit
def load_per_row(tensor: tl.tensor, rows: Rows) -> tl.tensor:
    """Load [R] from a contiguous tensor [B,T]. Rows that are not kept give 0."""
    return tl.load(tensor + rows.sample * rows.length + rows.positions, rows.kept, other=0)


@triton.jit
def store_per_row(tensor: tl.tensor, rows: Rows, values: tl.tensor) -> None:
    tl.store(tensor + rows.sample * rows.length + rows.positions, values, rows.positions < rows.length)


@triton.jit
def matmul(left: tl.tensor, right: tl.tensor, total: tl.tensor, META: tl.constexpr) -> tl.tensor:
    """`total + left @ right` in float32, with `left` rounded to the dtype of `right`. `total` may be None."""
    return tl.dot(left.to(right.dtype), right, total, input_precision=META.precision)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1
