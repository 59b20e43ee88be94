"""Loads, stores and padding masks for the recurrent kernels, whose tensors may be batch-major or time-major.

A run is one sweep over a sequence: a direction of a recurrent layer, or a pass of the episodic memory. A block is one
of several vectors of equal width that lie side by side in a row, such as a cell's gates.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastmc._kernels.tiles import STRIDE_SCALE, is_kept

MASK_TILE = tl.constexpr(128)  # steps of a mask that are read at once


class Sequences(NamedTuple):
    """A tensor [runs, samples, steps, blocks * width].

    The last stride is 1. The others are multiples of gcd(width, 8), or 0 to broadcast along that dimension, and are
    passed multiplied by STRIDE_SCALE.
    """

    data: Any
    run_stride: Any
    sample_stride: Any
    step_stride: Any


class Rows(NamedTuple):
    """Some rows of a `Sequences`. Each field is a scalar, or [R,1] with an entry for each row."""

    run: Any
    sample: Any  # int64, and within the batch even where the row is not valid
    step: Any
    valid: Any  # Rows that are not valid load as zeros, and are not stored.


class Directions(NamedTuple):
    """A layer's weight or bias for each direction. If `reverse` is None, every run uses `forward`."""

    forward: Any
    reverse: Any


@triton.jit
def for_run(pointers: Directions, run: tl.tensor) -> tl.tensor:
    return pointers.forward if pointers.reverse is None else tl.where(run == 0, pointers.forward, pointers.reverse)


@triton.jit
def run_time_bound(COUNT: tl.constexpr) -> tl.tensor:
    """Return COUNT as a run-time value, through a test that is always true, for use as a loop's bound.

    With a constant bound the compiler would unroll a short loop, and hold every iteration's addresses in registers.
    """
    return tl.where(tl.num_programs(1) == 1, COUNT, 0)


@triton.jit
def column_tile(first: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """The column indices [1,COUNT] from `first` on."""
    return first + tl.arange(0, COUNT)[None, :]


@triton.jit
def with_valid(rows: Rows, valid: tl.tensor) -> Rows:
    return Rows(rows.run, rows.sample, rows.step, valid)


@triton.jit
def from_block(x: Sequences, block: tl.tensor, WIDTH: tl.constexpr) -> Sequences:
    """A view of `x` that starts at block `block` of each row."""
    return Sequences(x.data + block * WIDTH, x.run_stride, x.sample_stride, x.step_stride)


@triton.jit
def row_starts(x: Sequences, rows: Rows, WIDTH: tl.constexpr) -> tl.tensor:
    # Dividing the strides by ALIGN and multiplying again proves the alignment, so the compiler emits vector loads.
    ALIGN: tl.constexpr = (WIDTH | 8) & -(WIDTH | 8)  # gcd(WIDTH, 8)
    UNIT: tl.constexpr = STRIDE_SCALE * ALIGN
    offset = (x.run_stride // UNIT).to(tl.int64) * rows.run + (x.sample_stride // UNIT).to(tl.int64) * rows.sample
    return x.data + (offset + (x.step_stride // UNIT).to(tl.int64) * rows.step) * ALIGN


@triton.jit
def load(x: Sequences, rows: Rows, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Load a tile [R,C] in the dtype of `x`."""
    return tl.load(row_starts(x, rows, WIDTH) + columns, rows.valid & (columns < WIDTH), other=0.0)


@triton.jit
def load_float(x: Sequences, rows: Rows, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Load a tile [R,C] as float32, or return zeros if `x` is None."""
    if x is None:
        tile = tl.zeros((rows.valid & (columns < WIDTH)).shape, tl.float32)
    else:
        tile = load(x, rows, columns, WIDTH).to(tl.float32)
    return tile


@triton.jit
def store(x: Sequences, rows: Rows, columns: tl.tensor, WIDTH: tl.constexpr, tile: tl.tensor) -> None:
    """Store a tile [R,C], unless `x` is None."""
    if x is not None:
        tl.store(row_starts(x, rows, WIDTH) + columns, tile, rows.valid & (columns < WIDTH))


@triton.jit
def load_blocks(x: Sequences, rows: Rows, columns: tl.tensor, WIDTH: tl.constexpr, COUNT: tl.constexpr) -> tl.tuple:
    """Load the same tile from each of the first COUNT blocks, in the dtype of `x`."""
    pointers, valid = row_starts(x, rows, WIDTH) + columns, rows.valid & (columns < WIDTH)
    tiles = ()
    for block in tl.static_range(COUNT):
        tiles += (tl.load(pointers + block * WIDTH, valid, other=0.0),)
    return tiles


@triton.jit
def store_blocks(x: Sequences, rows: Rows, columns: tl.tensor, WIDTH: tl.constexpr, tiles: tl.tuple) -> None:
    """Store one tile in each block, unless `x` is None."""
    if x is not None:
        pointers, valid = row_starts(x, rows, WIDTH) + columns, rows.valid & (columns < WIDTH)
        for block in tl.static_range(len(tiles)):
            tl.store(pointers + block * WIDTH, tiles[block], valid)


@triton.jit
def load_per_row(x: Sequences, rows: Rows) -> tl.tensor:
    """Load the first element of each row."""
    return tl.load(row_starts(x, rows, 1), rows.valid, other=0.0)


@triton.jit
def store_per_row(x: Sequences, rows: Rows, values: tl.tensor) -> None:
    """Store [R,1] in the first column, unless `x` is None."""
    store(x, rows, column_tile(0, 1), 1, values)


@triton.jit
def load_bias(bias: Directions, run: tl.tensor, start: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Load float32 [1,C] from the WIDTH elements at offset `start`, or return zeros if the layer has no bias."""
    if bias.forward is None:
        tile = tl.zeros(columns.shape, tl.float32)
    else:
        tile = tl.load(for_run(bias, run) + start + columns, columns < WIDTH, other=0.0).to(tl.float32)
    return tile


@triton.jit
def steps_of(run: tl.tensor, sample: tl.tensor, first: tl.tensor, length: tl.tensor, COUNT: tl.constexpr) -> Rows:
    """COUNT consecutive steps of one sample. Those before `length` are valid."""
    steps = first + tl.arange(0, COUNT)[:, None]
    return Rows(run, sample, steps, steps < length)


@triton.jit
def count_flat_tiles(batch: tl.tensor, length: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    return tl.cdiv(tl.cast(batch, tl.int64) * length, COUNT).to(tl.int32)


@triton.jit
def flat_rows(run: tl.tensor, tile: tl.tensor, batch: tl.tensor, length: tl.tensor, COUNT: tl.constexpr) -> Rows:
    """Tile number `tile` of the batch flattened to [B * T] rows. Rows past the end are not valid."""
    first = tl.cast(tile, tl.int64) * COUNT
    steps = (first % length).to(tl.int32) + tl.arange(0, COUNT)[:, None]
    samples = first // length + steps // length
    return Rows(run, tl.minimum(samples, batch - 1), steps % length, samples < batch)


@triton.jit
def without_padding(rows: Rows, mask: tl.tensor, length: tl.tensor) -> Rows:
    return with_valid(rows, is_kept(mask, rows.sample, rows.step, length, rows.valid))


@triton.jit
def any_valid(rows: Rows) -> tl.tensor:
    return tl.max(tl.max(rows.valid.to(tl.int32), 1), 0) != 0


@triton.jit
def steps_to_run(mask: tl.tensor, sample: tl.tensor, exists: tl.tensor, length: tl.tensor) -> tl.tensor:
    """One past the last step that any of the samples keeps. `sample` and `exists` are scalars or [R,1]."""
    end = length
    if mask is not None:
        if mask.dtype.element_ty == tl.int64:
            longest = tl.load(mask + sample, exists, other=0)
            if len(longest.shape) == 2:
                longest = tl.max(tl.max(longest, 1), 0)
            end = tl.minimum(tl.maximum(longest, 0), length).to(tl.int32)
        else:
            end = end * 0
            for first in tl.range(0, length, MASK_TILE, num_stages=1):
                steps = column_tile(first, MASK_TILE)
                kept = is_kept(mask, sample, steps, length, exists & (steps < length))
                end = tl.maximum(end, tl.max(tl.max(tl.where(kept, steps + 1, 0), 1), 0))
    return end
