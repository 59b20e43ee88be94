"""The gradients of a linear layer's weight and bias, over the kept steps of a batch.

    [dW, dbias] = dy.T @ [x, 1]

The sum over the steps is split into parts, which take tiles of steps in turn. A program computes one tile of dW for one
part of one run, and stores it in float32. `sums.sum_parts` then adds up the parts. Padding is never read, so it may
hold NaN.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fastmc._kernels.sequences import (
    Sequences,
    any_valid,
    column_tile,
    count_flat_tiles,
    flat_rows,
    load,
    row_starts,
    without_padding,
)
from fastmc._kernels.tiles import matmul, split_index, zeros


class Meta(NamedTuple):
    """The compile-time parameters of a weight's gradient."""

    outputs: int  # rows of dW
    inputs: int  # columns of dW
    width: int  # columns of a partial sum: the inputs, and one more if there is a bias
    stride: int  # between the rows of a partial sum
    precision: str
    rows: int  # outputs in a tile
    columns: int  # inputs in a tile
    depth: int  # steps in a tile
    # The stored dy has `gap` columns from `gap_start` on that are skipped. A GRU's du skips the block dx_n in this way.
    gap_start: int = 0
    gap: int = 0


@triton.jit
def store_part(
    partial: tl.tensor,
    index: tl.tensor,
    first_output: tl.tensor,
    inputs: tl.tensor,
    total: tl.tensor,
    WIDTH: tl.constexpr,
    META: tl.constexpr,
) -> None:
    """Store a tile of dW in partial sum number `index`."""
    outputs = first_output + tl.arange(0, META.rows)[:, None]
    pointers = partial + (index.to(tl.int64) * META.outputs + outputs) * META.stride + inputs
    tl.store(pointers, total, (outputs < META.outputs) & (inputs < WIDTH))


@triton.jit(do_not_specialize=["parts", "runs", "batch", "length"])
def weight_gradient(
    output_grad: Sequences,
    input: Sequences,
    mask: tl.tensor,
    partial: tl.tensor,
    parts: int,
    runs: int,
    batch: int,
    length: int,
    META: tl.constexpr,
) -> None:
    """Write the partial sums to `partial`, which is float32 [parts, runs, outputs, stride]."""
    rest, input_tile = split_index(tl.program_id(0), tl.cdiv(META.width, META.columns))
    index, output_tile = split_index(rest, tl.cdiv(META.outputs, META.rows))
    part, run = split_index(index, runs)
    outputs = column_tile(output_tile * META.rows, META.rows)
    inputs = column_tile(input_tile * META.columns, META.columns)
    stored_columns = outputs
    if META.gap > 0:
        # The gap starts at a multiple of its size. Without this hint the compiler would not use vector loads.
        ALIGN: tl.constexpr = (META.gap | 8) & -(META.gap | 8)  # gcd(gap, 8)
        stored_columns = outputs + tl.where(outputs < META.gap_start, 0, META.gap)
        stored_columns = tl.max_contiguous(tl.multiple_of(stored_columns, (1, ALIGN)), (1, ALIGN))
    total = zeros(META.rows, META.columns)
    for tile in tl.range(part, count_flat_tiles(batch, length, META.depth), parts, num_stages=1):
        rows = without_padding(flat_rows(run, tile, batch, length, META.depth), mask, length)
        if any_valid(rows):
            pointers = row_starts(output_grad, rows, META.outputs) + stored_columns
            grad = tl.load(pointers, rows.valid & (outputs < META.outputs), other=0.0)
            values = load(input, rows, inputs, META.inputs)
            values = tl.where(inputs == META.inputs, 1.0, values).to(values.dtype)  # the bias's column
            total = matmul(tl.trans(grad), values, total, META)
    store_part(partial, index, output_tile * META.rows, inputs, total, META.width, META)
