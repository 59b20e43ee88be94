"""The gradients of a linear layer's weight and bias, over the kept steps of a batch.

    [dW, dbias] = dy.T @ [x, 1]

The steps are dealt in tiles to several parts. A program takes one part of one run, for one tile of dW, and leaves
its sum in float32 for `sums.sum_parts` to add to the others. Padding is never read, so it may hold NaN.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fastmc._kernels.sequences import (
    Sequences,
    any_wanted,
    column_tile,
    count_flat_tiles,
    flat_rows,
    load,
    row_starts,
    without_padding,
)
from fastmc._kernels.tiles import product, split_index, zeros


class Plan(NamedTuple):
    outputs: int  # rows of dW
    inputs: int  # columns of dW
    width: int  # columns that are summed: the inputs, and one more for a bias
    stride: int  # between the rows of a partial sum
    precision: str
    rows: int  # outputs in a tile
    columns: int  # inputs in a tile
    depth: int  # steps in a tile
    gap_start: int = 0  # dy is stored with `gap` other columns before this one
    gap: int = 0


@triton.jit
def store_part(
    partial: tl.tensor,
    index: tl.tensor,
    first_output: tl.tensor,
    inputs: tl.tensor,
    total: tl.tensor,
    WIDTH: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    outputs = first_output + tl.arange(0, PLAN.rows)[:, None]
    pointers = partial + (index.to(tl.int64) * PLAN.outputs + outputs) * PLAN.stride + inputs
    tl.store(pointers, total, (outputs < PLAN.outputs) & (inputs < WIDTH))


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
    PLAN: tl.constexpr,
) -> None:
    """`partial` is [parts, runs, outputs, stride]."""
    rest, input_tile = split_index(tl.program_id(0), tl.cdiv(PLAN.width, PLAN.columns))
    index, output_tile = split_index(rest, tl.cdiv(PLAN.outputs, PLAN.rows))
    part, run = split_index(index, runs)
    outputs = column_tile(output_tile * PLAN.rows, PLAN.rows)
    inputs = column_tile(input_tile * PLAN.columns, PLAN.columns)
    stored_at = outputs
    if PLAN.gap > 0:
        # The gap starts at a multiple of its size. The compiler must be told so, or it would load by element.
        ALIGN: tl.constexpr = (PLAN.gap | 8) & -(PLAN.gap | 8)
        stored_at = outputs + tl.where(outputs < PLAN.gap_start, 0, PLAN.gap)
        stored_at = tl.max_contiguous(tl.multiple_of(stored_at, (1, ALIGN)), (1, ALIGN))
    total = zeros(PLAN.rows, PLAN.columns)
    for tile in tl.range(part, count_flat_tiles(batch, length, PLAN.depth), parts, num_stages=1):
        rows = without_padding(flat_rows(run, tile, batch, length, PLAN.depth), mask, length)
        if any_wanted(rows):
            pointers = row_starts(output_grad, rows, PLAN.outputs) + stored_at
            grad = tl.load(pointers, rows.wanted & (outputs < PLAN.outputs), other=0.0)
            values = load(input, rows, inputs, PLAN.inputs)
            values = tl.where(inputs == PLAN.inputs, 1.0, values).to(values.dtype)
            total = product(tl.trans(grad), values, total, PLAN)
    store_part(partial, index, output_tile * PLAN.rows, inputs, total, PLAN.width, PLAN)
