"""Products of one sample's tile with a weight [inputs, outputs], in float32, for the generated time loops.

`scan_traced.py` describes the tiles. START, WIDTH and SIZE here give the tile of outputs, and STRIDE is the distance
between the weight's rows.
"""

import triton
import triton.language as tl

from fastmc._kernels.scan_steps import Samples, pinned
from fastmc._kernels.sequences import Rows, Sequences, column_tile, row_starts, run_time_bound
from fastmc._kernels.tiles import zeros


@triton.jit
def _load_rows(
    weight: tl.tensor,
    inputs: tl.tensor,
    valid: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    outputs = column_tile(0, SIZE)
    offsets = inputs * STRIDE + outputs
    if SIZE > 4:  # A thread loads four weights at a time whatever their dtype, so that all dtypes get the same layout.
        offsets = tl.max_contiguous(offsets, (1, 4))
    return tl.load(weight + offsets, valid & (outputs < WIDTH), other=0.0).to(tl.float32)


@triton.jit
def _sum_over_inputs(terms: tl.tensor) -> tl.tensor:
    """The transpose keeps the weights' layout out of the cell, as in `state_product.finish_product`."""
    return tl.sum(tl.trans(terms), 1)[None, :]


@triton.jit
def read_block(
    weight: tl.tensor,
    STRIDE: tl.constexpr,
    FIRST_INPUT: tl.constexpr,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    START: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """Load the block [DEPTH,SIZE] that multiplies a tile of INPUTS columns, for the loop to hold in registers."""
    inputs = tl.arange(0, DEPTH)[:, None]
    return _load_rows(weight + (FIRST_INPUT * STRIDE + START), inputs, inputs < INPUTS, STRIDE, WIDTH, SIZE)


@triton.jit
def held_product(tile: tl.tensor, INPUTS: tl.constexpr, block: tl.tensor, sample: Samples) -> tl.tensor:
    DEPTH: tl.constexpr = block.shape[0]
    tile = pinned(tl.where(column_tile(0, DEPTH) < INPUTS, tile, 0.0), sample)
    terms = block * tl.reshape(tile, (DEPTH, 1))
    if DEPTH * block.shape[1] <= 1024:  # A thread may have just one term of a sum: see `row_maths.row_sum`.
        terms = tl.where(tl.arange(0, DEPTH)[:, None] < run_time_bound(DEPTH), terms, 0.0)
    return _sum_over_inputs(terms)


@triton.jit
def streamed_product(
    scratch: Sequences,
    rows: Rows,
    weight: tl.tensor,
    STRIDE: tl.constexpr,
    PLACE: tl.constexpr,
    FIRST_INPUT: tl.constexpr,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    START: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """Sum over the inputs from FIRST_INPUT on, DEPTH at a time. They lie in `scratch`, from column PLACE on."""
    left, total = row_starts(scratch, rows, 1) + PLACE, zeros(DEPTH, SIZE)
    # The grid has one axis, so this adds 0. A compiler that knew the count would unroll the loop, and spill registers.
    for first in tl.range(FIRST_INPUT, INPUTS + tl.program_id(1), DEPTH, num_stages=1):
        inputs = first + tl.arange(0, DEPTH)[:, None]
        block = _load_rows(weight + START, inputs, inputs < INPUTS, STRIDE, WIDTH, SIZE)
        total += block * tl.load(left + inputs, inputs < INPUTS, other=0.0)
    return _sum_over_inputs(total)
