"""Products of a program's states with the [H,H] blocks of a weight.

    forward:  u_k = h @ W_k.T        backward:  dh = sum over k of du_k @ W_k

With several samples, this is a `tl.dot`. One sample would fill only a sixteenth of a tensor core's tile, so its product
uses plain float32 multiplications. The product's inputs are cut into strips of `META.strip`, and each thread holds the
same offset in every strip. The long sum, across the strips, therefore stays within a thread, and only the short sum
within a strip crosses threads. `partial_product` does the first. `finish_product` does the second, once for any number
of partial products.

The functions share these compile-time arguments:

- META is a `scan_steps.Meta`.
- STRIDE is the distance between the weight's rows.
- INPUTS_FIRST is true if the weight is [inputs, outputs], as it is for backward's product, and false if it is [outputs,
  inputs].
- HELD selects the first `META.held` inputs if true, the others if false, and all if None.
"""

import triton
import triton.language as tl

from fastmc._kernels.sequences import Rows, Sequences, column_tile, from_block, load, run_time_bound
from fastmc._kernels.tiles import matmul, zeros


@triton.jit
def _is_input(inputs: tl.tensor, HELD: tl.constexpr, META: tl.constexpr) -> tl.tensor:
    """Which of `inputs` exist and are selected by HELD."""
    valid = inputs < META.size
    if HELD is not None:
        valid &= inputs < META.held if HELD else inputs >= META.held
    return valid


@triton.jit
def load_matrix(
    weight: tl.tensor,
    first_input: tl.tensor,
    first_output: tl.tensor,
    STRIDE: tl.constexpr,
    INPUTS_FIRST: tl.constexpr,
    META: tl.constexpr,
    HELD: tl.constexpr = None,
) -> tl.tensor:
    """Load a tile of `depth` inputs and `columns` outputs of one block, shaped for `partial_product`."""
    STRIPS: tl.constexpr = META.depth // META.strip
    STRIP: tl.constexpr = META.strip
    COLUMNS: tl.constexpr = META.columns
    if META.rows == 1 and not INPUTS_FIRST:
        # The strips are loaded as one tall matrix, whose layout is the same in every version of Triton.
        lines = tl.arange(0, STRIPS * COLUMNS)[:, None]
        inputs, outputs = column_tile(first_input, STRIP) + lines // COLUMNS * STRIP, first_output + lines % COLUMNS
    else:
        inputs, outputs = first_input + tl.arange(0, META.depth)[:, None], column_tile(first_output, COLUMNS)
    offsets = inputs * STRIDE + outputs if INPUTS_FIRST else outputs * STRIDE + inputs
    if META.rows == 1 and offsets.shape[1] > 4:
        # A thread loads four weights at a time whatever their dtype, so that all dtypes get the same layout.
        offsets = tl.max_contiguous(offsets, (1, 4))
    matrix = tl.load(weight + offsets, _is_input(inputs, HELD, META) & (outputs < META.size), other=0.0)
    if META.rows == 1:
        if INPUTS_FIRST:
            matrix = tl.reshape(matrix.to(tl.float32), (STRIPS, STRIP, COLUMNS))
        else:
            matrix = tl.reshape(matrix.to(tl.float32), (STRIPS, COLUMNS, STRIP))
    return matrix


@triton.jit
def _empty_total(INPUTS_FIRST: tl.constexpr, META: tl.constexpr) -> tl.tensor:
    if META.rows > 1:
        total = zeros(META.rows, META.columns)
    elif INPUTS_FIRST:
        total = zeros(META.strip, META.columns)
    else:
        total = zeros(META.columns, META.strip)
    return total


@triton.jit
def partial_product(
    vectors: tl.tensor,
    matrix: tl.tensor,
    total: tl.tensor,
    INPUTS_FIRST: tl.constexpr,
    META: tl.constexpr,
    HELD: tl.constexpr = None,
) -> tl.tensor:
    """Return `total + vectors @ matrix`, in a form that `finish_product` completes. `total` may be None."""
    if META.rows > 1:
        result = matmul(vectors, matrix, total, META)
    else:
        STRIPS: tl.constexpr = matrix.shape[0]
        STRIP: tl.constexpr = META.strip
        if INPUTS_FIRST:
            terms = matrix * tl.reshape(vectors.to(tl.float32), (STRIPS, STRIP, 1))
        else:
            terms = matrix * tl.reshape(vectors.to(tl.float32), (STRIPS, 1, STRIP))
        # Empty strips add -0.0, so that the compiler can remove them and their registers. Adding +0.0 is not a no-op.
        minus_zero = tl.full((1, 1, 1), 1 << 31, tl.uint32).to(tl.float32, bitcast=True)
        is_filled = _is_input(tl.arange(0, STRIPS)[:, None, None] * STRIP, HELD, META)
        result = tl.sum(tl.where(is_filled, terms, minus_zero), 0)
        if total is not None:
            result += total
    return result


@triton.jit
def finish_product(total: tl.tensor, INPUTS_FIRST: tl.constexpr, META: tl.constexpr) -> tl.tensor:
    """Complete a partial product, giving float32 [rows, columns]."""
    if META.rows == 1:
        # Reducing one axis and inserting the other stops the compiler from propagating the weights' layout through
        # the cell and into the next step's product, where it would give every thread whole rows of weights.
        total = tl.sum(tl.trans(total) if INPUTS_FIRST else total, 1)[None, :]
    return total


@triton.jit
def to_cell_layout(sums: tl.tuple) -> tl.tuple:
    """Reshape two to four of one sample's products from [C] to [1,C].

    The reshape moves them from the threads that summed them to the threads that run the cell, which takes barriers.
    Joining them into one tensor first lets them share those barriers.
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
    META: tl.constexpr,
) -> tl.tuple:
    """Compute one tile of `x @ W_k.T` for each block k, reading both operands from memory."""
    totals = ()
    for _ in tl.static_range(BLOCKS):
        totals += (_empty_total(META.transposed, META),)
    for first in range(0, run_time_bound(META.size) if META.streamed else META.size, META.depth):
        vectors = load(x, rows, column_tile(first, META.depth), META.size)
        sums = ()
        for block in tl.static_range(BLOCKS):
            start = weight + block * META.size * STRIDE
            matrix = load_matrix(start, first, first_output, STRIDE, META.transposed, META)
            sums += (partial_product(vectors, matrix, totals[block], META.transposed, META),)
        totals = sums
    products = ()
    for block in tl.static_range(BLOCKS):
        products += (finish_product(totals[block], META.transposed, META),)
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
    META: tl.constexpr,
) -> tl.tensor:
    """Compute one tile of the sum of `du_k @ W_k`, reading both operands from memory.

    The last du is block LAST_BLOCK of `grads`, and the others are its first blocks, in order.
    """
    total = _empty_total(True, META)
    for first in range(0, run_time_bound(META.size) if META.streamed else META.size, META.depth):
        for block in tl.static_range(BLOCKS):
            source = from_block(grads, LAST_BLOCK if block == BLOCKS - 1 else block, META.size)
            matrix = load_matrix(weight + block * META.size * STRIDE, first, first_output, STRIDE, True, META)
            total = partial_product(
                load(source, rows, column_tile(first, META.depth), META.size), matrix, total, True, META
            )
    return finish_product(total, True, META)
