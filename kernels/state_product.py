"""Products of a program's states with the [H,H] blocks of a weight.

    forward:  u_k = h @ W_k.T        backward:  dh = sum over k of du_k @ W_k

Several samples make a `tl.dot`. One sample would fill a sixteenth of a tensor core's tile, so its product is
taken in float32 by plain multiplications. The inputs are cut into strips, and a thread holds the same place in
every strip. So the long sum, over the strips, stays within a thread, and only the short sum within a strip crosses
threads. `multiply` takes the first and `finish` the second, which several blocks can then share.

PLAN is a `scan_steps.Plan`. STRIDE is the distance between the weight's rows. With INPUTS_FIRST a row belongs to
an input of the product, as in backward, and otherwise to an output. With HELD true, a function takes only the
first `PLAN.held` inputs, and with HELD false only the others.
"""

import triton
import triton.language as tl

from fastmc._kernels.sequences import Rows, Sequences, at_run_time, column_tile, from_block, load
from fastmc._kernels.tiles import product, zeros


@triton.jit
def _is_input(inputs: tl.tensor, HELD: tl.constexpr, PLAN: tl.constexpr) -> tl.tensor:
    wanted = inputs < PLAN.size
    if HELD is not None:
        wanted &= inputs < PLAN.held if HELD else inputs >= PLAN.held
    return wanted


@triton.jit
def load_matrix(
    weight: tl.tensor,
    first_input: tl.tensor,
    first_output: tl.tensor,
    STRIDE: tl.constexpr,
    INPUTS_FIRST: tl.constexpr,
    PLAN: tl.constexpr,
    HELD: tl.constexpr = None,
) -> tl.tensor:
    """A tile of `depth` inputs and `columns` outputs of one block, shaped for `multiply`."""
    STRIPS: tl.constexpr = PLAN.depth // PLAN.strip
    STRIP: tl.constexpr = PLAN.strip
    COLUMNS: tl.constexpr = PLAN.columns
    if PLAN.rows == 1 and not INPUTS_FIRST:
        # The strips are loaded as one tall matrix, whose layout is the same in every version of Triton.
        lines = tl.arange(0, STRIPS * COLUMNS)[:, None]
        inputs, outputs = column_tile(first_input, STRIP) + lines // COLUMNS * STRIP, first_output + lines % COLUMNS
    else:
        inputs, outputs = first_input + tl.arange(0, PLAN.depth)[:, None], column_tile(first_output, COLUMNS)
    offsets = inputs * STRIDE + outputs if INPUTS_FIRST else outputs * STRIDE + inputs
    if PLAN.rows == 1 and offsets.shape[1] > 4:
        # Threads take four weights at a time in every dtype, so that one layout serves them all.
        offsets = tl.max_contiguous(offsets, (1, 4))
    matrix = tl.load(weight + offsets, _is_input(inputs, HELD, PLAN) & (outputs < PLAN.size), other=0.0)
    if PLAN.rows == 1:
        if INPUTS_FIRST:
            matrix = tl.reshape(matrix.to(tl.float32), (STRIPS, STRIP, COLUMNS))
        else:
            matrix = tl.reshape(matrix.to(tl.float32), (STRIPS, COLUMNS, STRIP))
    return matrix


@triton.jit
def _empty_total(INPUTS_FIRST: tl.constexpr, PLAN: tl.constexpr) -> tl.tensor:
    if PLAN.rows > 1:
        total = zeros(PLAN.rows, PLAN.columns)
    elif INPUTS_FIRST:
        total = zeros(PLAN.strip, PLAN.columns)
    else:
        total = zeros(PLAN.columns, PLAN.strip)
    return total


@triton.jit
def multiply(
    vectors: tl.tensor,
    matrix: tl.tensor,
    total: tl.tensor,
    INPUTS_FIRST: tl.constexpr,
    PLAN: tl.constexpr,
    HELD: tl.constexpr = None,
) -> tl.tensor:
    """`total + vectors @ matrix`, for `finish` to complete. `total` may be None."""
    if PLAN.rows > 1:
        result = product(vectors, matrix, total, PLAN)
    else:
        STRIPS: tl.constexpr = matrix.shape[0]
        STRIP: tl.constexpr = PLAN.strip
        if INPUTS_FIRST:
            terms = matrix * tl.reshape(vectors.to(tl.float32), (STRIPS, STRIP, 1))
        else:
            terms = matrix * tl.reshape(vectors.to(tl.float32), (STRIPS, 1, STRIP))
        # The compiler drops the empty strips, with their registers, if they add -0.0. It may not drop +0.0.
        minus_zero = tl.full((1, 1, 1), 1 << 31, tl.uint32).to(tl.float32, bitcast=True)
        is_filled = _is_input(tl.arange(0, STRIPS)[:, None, None] * STRIP, HELD, PLAN)
        result = tl.sum(tl.where(is_filled, terms, minus_zero), 0)
        if total is not None:
            result += total
    return result


@triton.jit
def finish(total: tl.tensor, INPUTS_FIRST: tl.constexpr, PLAN: tl.constexpr) -> tl.tensor:
    """The product, float32 [rows, columns]."""
    if PLAN.rows == 1:
        # Summing one axis and adding back the other keeps the compiler from carrying the weights' layout on through
        # the cell, and round the loop to the next product, where it would give every thread whole rows of weights.
        total = tl.sum(tl.trans(total) if INPUTS_FIRST else total, 1)[None, :]
    return total


@triton.jit
def exchange_together(sums: tl.tuple) -> tl.tuple:
    """Two to four of one sample's products, from [C] to [1,C].

    That moves them from the threads that summed them to those that run the cell. Joined, they share the barriers.
    """
    COUNT: tl.constexpr = len(sums)
    joined = tl.join(tl.join(sums[0], sums[2 % COUNT]), tl.join(sums[1], sums[3 % COUNT]))
    even, odd = tl.split(joined[None, :, :, :])
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return (first, second, third, fourth)[:COUNT]


@triton.jit
def streamed_products(
    x: Sequences,
    rows: Rows,
    weight: tl.tensor,
    first_output: tl.tensor,
    BLOCKS: tl.constexpr,
    STRIDE: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tuple:
    """A tile of `x @ W_k.T` for each block k, with both operands read from memory."""
    totals = ()
    for _ in tl.static_range(BLOCKS):
        totals += (_empty_total(PLAN.transposed, PLAN),)
    for first in range(0, at_run_time(PLAN.size) if PLAN.streamed else PLAN.size, PLAN.depth):
        vectors = load(x, rows, column_tile(first, PLAN.depth), PLAN.size)
        sums = ()
        for block in tl.static_range(BLOCKS):
            start = weight + block * PLAN.size * STRIDE
            matrix = load_matrix(start, first, first_output, STRIDE, PLAN.transposed, PLAN)
            sums += (multiply(vectors, matrix, totals[block], PLAN.transposed, PLAN),)
        totals = sums
    products = ()
    for block in tl.static_range(BLOCKS):
        products += (finish(totals[block], PLAN.transposed, PLAN),)
    return products


@triton.jit
def streamed_product_backward(
    grads: Sequences,
    rows: Rows,
    weight: tl.tensor,
    first_output: tl.tensor,
    BLOCKS: tl.constexpr,
    LAST_BLOCK: tl.constexpr,
    STRIDE: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """A tile of the sum of `du_k @ W_k`. The last du is block LAST_BLOCK of `grads`, and the others come in order."""
    total = _empty_total(True, PLAN)
    for first in range(0, at_run_time(PLAN.size) if PLAN.streamed else PLAN.size, PLAN.depth):
        for block in tl.static_range(BLOCKS):
            source = from_block(grads, LAST_BLOCK if block == BLOCKS - 1 else block, PLAN.size)
            matrix = load_matrix(weight + block * PLAN.size * STRIDE, first, first_output, STRIDE, True, PLAN)
            total = multiply(load(source, rows, column_tile(first, PLAN.depth), PLAN.size), matrix, total, True, PLAN)
    return finish(total, True, PLAN)
