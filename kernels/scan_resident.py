"""The time loop for a state that fits one tile, so that it and the recurrent weights stay on the chip.

    forward:   u = h @ W.T + bias;  state = cell(x, u, state)
    backward:  dstate, dx, du = cell'(record, dstate + doutput);  dh += du @ W

A program takes its samples through all their steps. With one sample the weights are held in registers, as
float32. If they do not all fit, the last inputs' weights are read again at each step, from the first-level cache.
With 16 samples the weights are held in shared memory, for the tensor cores.

Steps wait for each other, so what counts is the latency of one. Each starts by asking for the next one's inputs.
"""

import triton
import triton.language as tl

from fastmc._kernels.cells import State
from fastmc._kernels.scan_steps import (
    Backward,
    Forward,
    Samples,
    Scan,
    at_step,
    load_biases,
    load_for_backward,
    load_gating,
    load_state,
    nth_step,
    restarted,
    restarted_products,
    step_backward,
    step_forward,
    store_gate_grad,
    store_state,
    with_biases,
)
from fastmc._kernels.sequences import column_tile, for_run, load_blocks
from fastmc._kernels.state_product import exchange_together, finish, load_matrix, multiply


@triton.jit
def _load_held(weight: tl.tensor, DTYPE: tl.constexpr, BACKWARD: tl.constexpr, PLAN: tl.constexpr) -> tl.tuple:
    """What is loaded once of each block. Tensor cores take it in the call's DTYPE."""
    held = ()
    for block in tl.static_range(tl.constexpr(PLAN.blocks)):
        matrix = load_matrix(weight + block * PLAN.size * PLAN.size, 0, 0, PLAN.size, BACKWARD, PLAN, HELD=True)
        held += (matrix.to(tl.float32 if PLAN.rows == 1 else DTYPE),)
    return held


@triton.jit
def _multiply_block(
    vectors: tl.tensor,
    weight: tl.tensor,
    held: tl.tuple,
    total: tl.tensor,
    BLOCK: tl.constexpr,
    BACKWARD: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    total = multiply(vectors, held[BLOCK], total, BACKWARD, PLAN, HELD=True)
    if PLAN.held < PLAN.size:
        rest = load_matrix(weight + BLOCK * PLAN.size * PLAN.size, 0, 0, PLAN.size, BACKWARD, PLAN, HELD=False)
        total = multiply(vectors, rest, total, BACKWARD, PLAN, HELD=False)
    return total


@triton.jit
def _project_state(hidden: tl.tensor, weight: tl.tensor, held: tl.tuple, PLAN: tl.constexpr) -> tl.tuple:
    products = ()
    for block in tl.static_range(tl.constexpr(PLAN.blocks)):
        total = _multiply_block(hidden, weight, held, None, block, False, PLAN)
        products += (tl.sum(total, 1) if PLAN.rows == 1 else total,)
        if PLAN.held < PLAN.size and block < PLAN.blocks - 1:
            tl.debug_barrier()  # Otherwise the assembler would load the rest of every block at once, and spill.
    return exchange_together(products) if PLAN.rows == 1 else products


@triton.jit
def _pinned(state: State, samples: Samples, PLAN: tl.constexpr) -> State:
    """`state`, unchanged, since `end` is never negative.

    One sample's product needs much of the state in every thread. To save that exchange, the compiler would have
    every thread compute the whole cell for all that it needs. It cannot trace a value back through a `while`.
    """
    hidden, end = state.hidden, samples.end
    if PLAN.rows == 1:
        while end < 0:
            hidden, end = -hidden, end + 1
    return State(hidden, state.cell)


@triton.jit
def resident_forward(scan: Scan, io: Forward, samples: Samples, PLAN: tl.constexpr) -> None:
    columns, weight = column_tile(0, PLAN.columns), for_run(scan.weight, samples.run)
    held = _load_held(weight, io.projected.data.dtype.element_ty, False, PLAN)
    biases = load_biases(io.bias, samples.run, columns, PLAN)
    state = _pinned(load_state(io.first, at_step(samples, 0), columns, PLAN), samples, PLAN)
    rows = nth_step(samples, 0)
    gating = load_gating(scan, rows, samples.length)
    from_input = load_blocks(io.projected, rows, columns, PLAN.size, PLAN.blocks)
    for count in tl.range(0, samples.end, num_stages=1):
        next_rows = nth_step(samples, count + 1)
        next_gating = load_gating(scan, next_rows, samples.length)
        next_input = load_blocks(io.projected, next_rows, columns, PLAN.size, PLAN.blocks)
        products = _project_state(state.hidden, weight, held, PLAN)
        if PLAN.rows > 1 or PLAN.held < PLAN.size:  # Then there are no registers to keep the biases in.
            biases = load_biases(io.bias, samples.run, columns, PLAN)
        from_state = with_biases(restarted_products(scan, gating, products), biases)
        state = restarted(scan, gating, state)
        state = step_forward(scan, io, nth_step(samples, count), columns, gating, from_input, from_state, state, PLAN)
        gating, from_input = next_gating, next_input
    store_state(io.last, at_step(samples, 0), columns, state, PLAN)


@triton.jit
def resident_backward(scan: Scan, grads: Backward, samples: Samples, PLAN: tl.constexpr) -> None:
    columns, weight = column_tile(0, PLAN.columns), for_run(scan.weight, samples.run)
    held = _load_held(weight, scan.record.data.dtype.element_ty, True, PLAN)
    state_grad = _pinned(load_state(grads.last, at_step(samples, 0), columns, PLAN), samples, PLAN)
    rows = nth_step(samples, samples.end - 1)
    gating = load_gating(scan, rows, samples.length)
    record, output_grad = load_for_backward(scan, grads, rows, columns, PLAN)
    for done in tl.range(0, samples.end, num_stages=1):
        count = samples.end - 1 - done
        this_step, next_rows = nth_step(samples, count), nth_step(samples, count - 1)
        next_gating = load_gating(scan, next_rows, samples.length)
        next_record, next_output_grad = load_for_backward(scan, grads, next_rows, columns, PLAN)
        state_grad, from_state, gate_grad = step_backward(
            grads, this_step, columns, gating, record, output_grad, state_grad, PLAN
        )
        total = None
        for block in tl.static_range(tl.constexpr(PLAN.blocks)):
            total = _multiply_block(from_state[block], weight, held, total, block, True, PLAN)
        state_grad = restarted(scan, gating, State(state_grad.hidden + finish(total, True, PLAN), state_grad.cell))
        store_gate_grad(grads, this_step, gate_grad)
        gating, record, output_grad = next_gating, next_record, next_output_grad
    store_state(grads.first, at_step(samples, 0), columns, state_grad, PLAN)
