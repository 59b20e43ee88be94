"""The episodic memory's update at the end of a pass, from the memory m, the episode e and the question q.

    DMN:    m' = GRUCell(e, m)                     de = dx @ W_ih      dm = dh + du @ W_hh, as in `cells.py`
    DMN+:   m' = relu([m, e, q] @ W.T + bias)      [dm, de, dq] = (dm' where m' > 0) @ W, with the pass's own W

The story's program takes a tile of columns at a time, and reads each weight once. Backward also stores the projections'
gradients, from which `weight_gradient.py` later computes those of the weights.
"""

import triton
import triton.language as tl

from fastmc._kernels.cells import State, cell_backward, cell_forward
from fastmc._kernels.scan_steps import Samples, load_biases, with_biases
from fastmc._kernels.sequences import (
    Directions,
    Sequences,
    column_tile,
    from_block,
    load_blocks,
    load_float,
    store,
    store_blocks,
)
from fastmc._kernels.state_product import streamed_product_backward, streamed_products
from fastmc._kernels.story import (
    EPISODE,
    MEMORY,
    QUESTION,
    UPDATE,
    UPDATE_ACTIVATIONS,
    Gradients,
    Layers,
    add_to_vector,
    in_pass,
    load_parameter,
    load_vector,
    store_vector,
    vector_row,
)


@triton.jit
def _gru_projection(
    vectors: Sequences,
    slot: tl.constexpr,
    weight: tl.tensor,
    bias: tl.tensor,
    story: Samples,
    first: tl.tensor,
    LOOP: tl.constexpr,
) -> tl.tuple:
    """One tile of each of the three gates of `vector @ weight.T + bias`, for the vector in `slot`."""
    products = streamed_products(
        from_block(vectors, slot, LOOP.size), vector_row(story), weight, first, 3, LOOP.size, LOOP
    )
    return with_biases(products, load_biases(Directions(bias, None), story.run, column_tile(first, LOOP.columns), LOOP))


@triton.jit
def _gru_update(layers: Layers, vectors: Sequences, story: Samples, first: tl.tensor, LOOP: tl.constexpr) -> tl.tensor:
    columns = column_tile(first, LOOP.columns)
    from_input = _gru_projection(vectors, EPISODE, layers.update_weight_ih, layers.update_bias_ih, story, first, LOOP)
    from_state = _gru_projection(vectors, MEMORY, layers.update_weight_hh, layers.update_bias_hh, story, first, LOOP)
    memory = load_vector(vectors, story, MEMORY, columns, LOOP.size)
    state, activations = cell_forward(from_input, from_state, State(memory, memory), tl.full((), 1.0, tl.float32), LOOP)
    store_blocks(from_block(vectors, UPDATE_ACTIVATIONS, LOOP.size), vector_row(story), columns, LOOP.size, activations)
    return state.hidden


@triton.jit
def _relu_weight(layers: Layers, story: Samples, slot: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The address of the columns of this pass's W that multiply the vector in `slot`."""
    return layers.update_weight_ih + tl.cast(story.run, tl.int64) * (3 * SIZE * SIZE) + slot * SIZE


@triton.jit
def _relu_update(layers: Layers, vectors: Sequences, story: Samples, first: tl.tensor, LOOP: tl.constexpr) -> tl.tensor:
    total = load_parameter(layers.update_bias_ih + story.run * LOOP.size, column_tile(first, LOOP.columns), LOOP.size)
    for slot in tl.range(MEMORY, QUESTION + 1, num_stages=1):
        source, weight = from_block(vectors, slot, LOOP.size), _relu_weight(layers, story, slot, LOOP.size)
        total += streamed_products(source, vector_row(story), weight, first, 1, 3 * LOOP.size, LOOP)[0]
    return tl.where(total < 0, 0.0, total)  # Unlike `tl.maximum`, this propagates NaN.


@triton.jit(noinline=True)
def update_memory(layers: Layers, vectors: Sequences, memories: Sequences, story: Samples, META: tl.constexpr) -> None:
    """Compute the new memory, and store it both in `memories` and as the next pass's MEMORY."""
    LOOP: tl.constexpr = META.loop
    for first in tl.range(0, LOOP.size, LOOP.columns, num_stages=1):
        if META.is_dmn:
            memory = _gru_update(layers, vectors, story, first, LOOP)
        else:
            memory = _relu_update(layers, vectors, story, first, LOOP)
        columns = column_tile(first, LOOP.columns)
        store(memories, vector_row(story), columns, LOOP.size, memory)
        store_vector(vectors, in_pass(story, story.run + 1), MEMORY, columns, LOOP.size, memory)
    tl.debug_barrier()


@triton.jit(noinline=True)
def update_backward(
    layers: Layers, vectors: Sequences, memories_grad: Sequences, grads: Gradients, story: Samples, META: tl.constexpr
) -> None:
    """Replace the running gradient of the new memory by the gradients of the update's inputs."""
    LOOP: tl.constexpr = META.loop
    row, projection_grads = vector_row(story), from_block(grads.vectors, UPDATE, LOOP.size)
    for first in tl.range(0, LOOP.size, LOOP.columns, num_stages=1):
        columns = column_tile(first, LOOP.columns)
        grad = load_vector(grads.running, story, MEMORY, columns, LOOP.size)
        grad += load_float(memories_grad, row, columns, LOOP.size)
        if META.is_dmn:
            activations = load_blocks(from_block(vectors, UPDATE_ACTIVATIONS, LOOP.size), row, columns, LOOP.size, 5)
            previous_grad, blocks, _ = cell_backward(activations, State(grad, grad), tl.full((), 1.0, tl.float32), LOOP)
            memory_grad = previous_grad.hidden
        else:
            memory = load_vector(vectors, in_pass(story, story.run + 1), MEMORY, columns, LOOP.size)
            blocks, memory_grad = (tl.where(memory <= 0, 0.0, grad),), tl.zeros(grad.shape, tl.float32)
        store_blocks(projection_grads, row, columns, LOOP.size, blocks)
        tl.debug_barrier()  # Every thread must have read the gradient before it is replaced.
        store_vector(grads.running, story, MEMORY, columns, LOOP.size, memory_grad)
        store_vector(grads.running, story, EPISODE, columns, LOOP.size, 0.0)
    tl.debug_barrier()

    for first in tl.range(0, LOOP.size, LOOP.columns, num_stages=1):
        columns = column_tile(first, LOOP.columns)
        if META.is_dmn:
            # Of the three gates' gradients, the last is block 2 (dx_n) for W_ih and block 3 (du_n) for W_hh.
            grad = streamed_product_backward(
                projection_grads, row, layers.update_weight_ih, first, 3, 2, LOOP.size, LOOP
            )
            store_vector(grads.running, story, EPISODE, columns, LOOP.size, grad)
            grad = streamed_product_backward(
                projection_grads, row, layers.update_weight_hh, first, 3, 3, LOOP.size, LOOP
            )
            add_to_vector(grads.running, story, MEMORY, columns, LOOP.size, grad)
        else:
            for slot in tl.range(MEMORY, QUESTION + 1, num_stages=1):
                weight = _relu_weight(layers, story, slot, LOOP.size)
                grad = streamed_product_backward(projection_grads, row, weight, first, 1, 0, 3 * LOOP.size, LOOP)
                add_to_vector(grads.running, story, slot, columns, LOOP.size, grad)
    tl.debug_barrier()
