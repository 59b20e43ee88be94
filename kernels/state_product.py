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
def _unstacked(x: tl.tensor) -> tl.tuple:
    """Split [A,B,N] into N tiles [A,B]. If each thread holds whole rows of N, this only renames registers."""
    A: tl.constexpr = x.shape[0]
    B: tl.constexpr = x.shape[1]
    N: tl.constexpr = x.shape[2]
    parts = (x,)
    for level in tl.static_range(1, 8):
        if N >> level > 0:
            evens, odds = (), ()
            for index in tl.static_range(len(parts)):
                even, odd = tl.split(tl.reshape(parts[index], (A, B, N >> level, 2)))
                evens += (even,)
                odds += (odd,)
            parts = evens + odds
    tiles = ()
    for index in tl.static_range(N):
        tiles += (tl.reshape(parts[index], (A, B)),)
    return tiles


@triton.jit
def _joined(tiles: tl.tuple) -> tl.tensor:
    """Put two to four tiles into one, along two new last axes."""
    COUNT: tl.constexpr = len(tiles)
    return tl.join(tl.join(tiles[0], tiles[2 % COUNT]), tl.join(tiles[1], tiles[3 % COUNT]))


@triton.jit
def _separated(joined: tl.tensor) -> tl.tuple:
    even, odd = tl.split(joined)
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _in_layout_of(matrix: tl.tensor, values: tl.tensor) -> tl.tensor:
    """Broadcast `values` to the shape of `matrix`, and so to the threads that hold it.

    The selection always takes `values`. Triton does not see that when it chooses layouts, and LLVM removes it later.
    """
    strips = tl.arange(0, matrix.shape[0])
    for _ in tl.static_range(1, len(matrix.shape)):
        strips = tl.expand_dims(strips, -1)
    return tl.where(strips == matrix.shape[0], matrix, values)


@triton.jit
def as_operand(vectors: tl.tensor, matrix: tl.tensor, INPUTS_FIRST: tl.constexpr, META: tl.constexpr) -> tl.tensor:
    """Prepare a tile [rows, depth] for `partial_product` with matrices like `matrix`."""
    if META.rows == 1:
        STRIPS: tl.constexpr = matrix.shape[0]
        STRIP: tl.constexpr = META.strip
        if INPUTS_FIRST:
            vectors = _in_layout_of(matrix, tl.reshape(vectors.to(tl.float32), (STRIPS, STRIP, 1)))
        else:
            vectors = _in_layout_of(matrix, tl.reshape(vectors.to(tl.float32), (STRIPS, 1, STRIP)))
    return vectors


@triton.jit
def as_backward_operands(blocks: tl.tuple, matrix: tl.tensor, META: tl.constexpr) -> tl.tuple:
    """`as_operand` for each block of du. Moving them between threads takes barriers, which one tensor shares."""
    if META.rows == 1:
        STRIPS: tl.constexpr = matrix.shape[0]
        STRIP: tl.constexpr = META.strip
        if len(blocks) == 1:
            blocks = (as_operand(blocks[0], matrix, True, META),)
        elif len(blocks) == 2:
            joined = tl.reshape(tl.join(blocks[0], blocks[1]), (STRIPS, STRIP, 1, 2))
            first, second = tl.split(_in_layout_of(tl.join(matrix, matrix), joined))
            blocks = (first, second)
        else:
            joined = tl.reshape(_joined(blocks), (STRIPS, STRIP, 1, 2, 2))
            blocks = _separated(_in_layout_of(_joined((matrix, matrix)), joined))[: len(blocks)]
    return blocks


@triton.jit
def partial_product(
    operand: tl.tensor, matrix: tl.tensor, total: tl.tensor, META: tl.constexpr, HELD: tl.constexpr = None
) -> tl.tensor:
    """Return `total + operand @ matrix`, in a form that `finish_product` completes. `total` may be None."""
    if META.rows > 1:
        total = matmul(operand, matrix, total, META)
    else:
        # `tl.sum` adds in a tree, which lets only half of the multiplications fuse with an addition. A chain fuses all.
        weights, values = _unstacked(tl.permute(matrix, (1, 2, 0))), _unstacked(tl.permute(operand, (1, 2, 0)))
        FIRST: tl.constexpr = META.held // META.strip if HELD is not None and not HELD else 0
        END: tl.constexpr = META.held if HELD is not None and HELD else META.size
        for strip in tl.static_range(FIRST, len(weights)):
            if strip * META.strip < END:
                term = weights[strip] * values[strip]
                total = term if total is None else term + total
    return total


@triton.jit
def finish_product(total: tl.tensor, INPUTS_FIRST: tl.constexpr, META: tl.constexpr) -> tl.tensor:
    """Complete a partial product, giving float32 [rows, columns].

    Inserting an axis stops the compiler from propagating the weights' layout through the cell and into the next step's
    product, where it would give every thread whole rows of weights.
    """
    if META.rows == 1:
        if INPUTS_FIRST:
            # The terms of a sum lie in different warps. Moving them all to the cell's threads takes fewer barriers than
            # `tl.sum`, whose result would still have to move there.
            terms = _unstacked(tl.trans(total)[None, :, :])
            total = terms[0]
            for index in tl.static_range(1, len(terms)):
                total += terms[index]
        else:
            total = tl.sum(total, 1)[None, :]
    return total


@triton.jit
def to_cell_layout(sums: tl.tuple) -> tl.tuple:
    """Reshape two to four of one sample's products from [C] to [1,C].

    The reshape moves them from the threads that summed them to the threads that run the cell, which takes barriers.
    Joining them into one tensor first lets them share those barriers.
    """
    return _separated(_joined(sums)[None, :, :, :])[: len(sums)]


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
            sums += (partial_product(as_operand(vectors, matrix, META.transposed, META), matrix, totals[block], META),)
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
            vectors = load(source, rows, column_tile(first, META.depth), META.size)
            total = partial_product(as_operand(vectors, matrix, True, META), matrix, total, META)
    return finish_product(total, True, META)
