"""The time loop for a state that fits one tile, so that it and the recurrent weights stay on the multiprocessor.

    forward:   u = h @ W.T + bias;  state = cell(x, u, state)
    backward:  dstate, dx, du = cell_backward(activations, dstate + doutput);  dh += du @ W

A program takes its samples through all their steps. With one sample, it holds the weights in registers, as float32. If
they do not all fit, it holds those of the first `META.held` inputs, and reads the rest from the L1 cache at each step.
With 16 samples, it holds the weights in shared memory and uses the tensor cores.

Each step depends on the one before, so the latency of a step decides the speed. Each step therefore begins by
prefetching the next one's inputs.
"""

import triton
import triton.language as tl

from fastmc._kernels.cells import State
from fastmc._kernels.scan_steps import (
    BackwardArgs,
    ForwardArgs,
    Samples,
    ScanArgs,
    at_step,
    load_biases,
    load_for_backward,
    load_gating,
    load_state,
    nth_step,
    pinned,
    restarted,
    restarted_products,
    step_backward,
    step_forward,
    store_gate_grad,
    store_state,
    with_biases,
)
from fastmc._kernels.sequences import column_tile, for_run, load_blocks
from fastmc._kernels.state_product import (
    as_backward_operands,
    as_operand,
    finish_product,
    load_matrix,
    partial_product,
    to_cell_layout,
)


@triton.jit
def _load_held(weight: tl.tensor, DTYPE: tl.constexpr, BACKWARD: tl.constexpr, META: tl.constexpr) -> tl.tuple:
    """Load the weights that the loop holds, as a tile for each gate. Tensor cores take them in the call's DTYPE."""
    held = ()
    for block in tl.static_range(tl.constexpr(META.blocks)):
        matrix = load_matrix(weight + block * META.size * META.size, 0, 0, META.size, BACKWARD, META, HELD=True)
        held += (matrix.to(tl.float32 if META.rows == 1 else DTYPE),)
    return held


@triton.jit
def _multiply_block(
    vectors: tl.tensor,
    weight: tl.tensor,
    held: tl.tuple,
    total: tl.tensor,
    BLOCK: tl.constexpr,
    BACKWARD: tl.constexpr,
    META: tl.constexpr,
) -> tl.tensor:
    """Add the partial product with one gate's weights to `total`: first the held ones, then any others."""
    total = partial_product(vectors, held[BLOCK], total, META, HELD=True)
    if META.held < META.size:
        rest = load_matrix(weight + BLOCK * META.size * META.size, 0, 0, META.size, BACKWARD, META, HELD=False)
        total = partial_product(vectors, rest, total, META, HELD=False)
    return total


@triton.jit
def _finished(total: tl.tensor) -> tl.tensor:
    """Return `total` through a loop that never runs, as the grid has one axis, but that needs its value.

    ptxas would otherwise put off one block's multiplications, load the rest of the next block too, and spill registers.
    """
    count = tl.program_id(1)
    while count > 0:
        total, count = -total, count - 1
    return total


@triton.jit
def _project_state(hidden: tl.tensor, weight: tl.tensor, held: tl.tuple, META: tl.constexpr) -> tl.tuple:
    """Compute `hidden @ W.T`, as a tile for each gate."""
    products, operand = (), as_operand(hidden, held[0], False, META)
    for block in tl.static_range(tl.constexpr(META.blocks)):
        total = _multiply_block(operand, weight, held, None, block, False, META)
        if META.held < META.size and block < META.blocks - 1:
            total = _finished(total)
        products += (tl.sum(total, 1) if META.rows == 1 else total,)
    return to_cell_layout(products) if META.rows == 1 else products


@triton.jit
def _project_grads(blocks: tl.tuple, weight: tl.tensor, held: tl.tuple, META: tl.constexpr) -> tl.tensor:
    """Compute `du @ W`. The blocks move to the product's threads together, or in pairs if registers are short."""
    GROUP: tl.constexpr = 2 if META.held < META.size else 4
    total = None
    for block in tl.static_range(len(blocks)):
        if block % GROUP == 0:
            group = ()
            for member in tl.static_range(block, len(blocks)):
                if member < block + GROUP:
                    group += (blocks[member],)
            operands = as_backward_operands(group, held[0], META)
        total = _multiply_block(operands[block % GROUP], weight, held, total, block, True, META)
        if META.held < META.size and block < META.blocks - 1:
            total = _finished(total)
    return finish_product(total, True, META)


@triton.jit
def _optimisation_barrier(state: State, samples: Samples, META: tl.constexpr) -> State:
    return State(pinned(state.hidden, samples) if META.rows == 1 else state.hidden, state.cell)


@triton.jit
def resident_forward(scan: ScanArgs, io: ForwardArgs, samples: Samples, META: tl.constexpr) -> None:
    columns, weight = column_tile(0, META.columns), for_run(scan.weight, samples.run)
    held = _load_held(weight, io.projected.data.dtype.element_ty, False, META)
    biases = load_biases(io.bias, samples.run, columns, META)
    state = _optimisation_barrier(load_state(io.initial, at_step(samples, 0), columns, META), samples, META)
    rows = nth_step(samples, 0)
    gating = load_gating(scan, rows, samples.length)
    from_input = load_blocks(io.projected, rows, columns, META.size, META.blocks)
    for count in tl.range(0, samples.end, num_stages=1):
        next_rows = nth_step(samples, count + 1)
        next_gating = load_gating(scan, next_rows, samples.length)
        next_input = load_blocks(io.projected, next_rows, columns, META.size, META.blocks)
        products = _project_state(state.hidden, weight, held, META)
        if META.rows > 1 or META.held < META.size:  # No registers are left to hold the biases.
            biases = load_biases(io.bias, samples.run, columns, META)
        from_state = with_biases(restarted_products(scan, gating, products), biases)
        state = restarted(scan, gating, state)
        state = step_forward(scan, io, nth_step(samples, count), columns, gating, from_input, from_state, state, META)
        gating, from_input = next_gating, next_input
    store_state(io.final, at_step(samples, 0), columns, state, META)


@triton.jit
def resident_backward(scan: ScanArgs, grads: BackwardArgs, samples: Samples, META: tl.constexpr) -> None:
    columns, weight = column_tile(0, META.columns), for_run(scan.weight, samples.run)
    held = _load_held(weight, scan.activations.data.dtype.element_ty, True, META)
    state_grad = _optimisation_barrier(load_state(grads.final, at_step(samples, 0), columns, META), samples, META)
    rows = nth_step(samples, samples.end - 1)
    gating = load_gating(scan, rows, samples.length)
    activations, output_grad = load_for_backward(scan, grads, rows, columns, META)
    for done in tl.range(0, samples.end, num_stages=1):
        count = samples.end - 1 - done
        this_step, next_rows = nth_step(samples, count), nth_step(samples, count - 1)
        next_gating = load_gating(scan, next_rows, samples.length)
        next_activations, next_output_grad = load_for_backward(scan, grads, next_rows, columns, META)
        state_grad, state_projection_grads, gate_grad = step_backward(
            grads, this_step, columns, gating, activations, output_grad, state_grad, META
        )
        store_gate_grad(grads, this_step, gate_grad)
        through_weights = _project_grads(state_projection_grads, weight, held, META)
        state_grad = restarted(scan, gating, State(state_grad.hidden + through_weights, state_grad.cell))
        gating, activations, output_grad = next_gating, next_activations, next_output_grad
    store_state(grads.initial, at_step(samples, 0), columns, state_grad, META)
