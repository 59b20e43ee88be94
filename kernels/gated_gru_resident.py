"""The gated GRU's time loop, with the state and the recurrent weights on the chip throughout.

A program takes its samples through all their steps; samples never interact, so programs never wait for each
other. With tensor cores it takes 16 samples. Without them a step's time grows with the samples, so it takes
one, and each thread keeps whole strips of the weights in its registers.
"""

import triton
import triton.language as tl

from fastmc._kernels.gated_gru_cell import (
    Backward,
    Blocks,
    Forward,
    Steps,
    clear_backward,
    clear_forward,
    load_biases,
    load_gate,
    load_step,
    own_samples,
    step_backward,
    step_forward,
    steps_to_run,
    store_gate_grad,
    store_step,
)
from fastmc._kernels.tiles import load_at, product

STAGES = tl.constexpr(3)  # a step's tiles are fetched two steps ahead


@triton.jit
def _load_matrix(weight: tl.tensor, dtype: tl.constexpr, TRANSPOSE: tl.constexpr, PLAN: tl.constexpr) -> tl.tensor:
    """[H,H], as `_times` wants it."""
    indices = tl.arange(0, PLAN.columns)
    if PLAN.rows == 1:
        # [strips, H, depth]: the long sum over strips stays within a thread, and the rest within a few lanes.
        # It is loaded as a matrix, whose layout is the same in every version of Triton.
        STRIPS: tl.constexpr = PLAN.columns // PLAN.depth
        lines = tl.arange(0, STRIPS * PLAN.columns)[:, None]
        outputs, inputs = lines % PLAN.columns, lines // PLAN.columns * PLAN.depth + tl.arange(0, PLAN.depth)[None, :]
        matrix = tl.load(weight + outputs * PLAN.size + inputs, (outputs < PLAN.size) & (inputs < PLAN.size), other=0.0)
        matrix = tl.reshape(matrix, (STRIPS, indices.shape[0], inputs.shape[1]))
    else:
        matrix = load_at(weight + indices * PLAN.size, indices < PLAN.size, indices, PLAN.size).to(dtype)
        if TRANSPOSE:
            matrix = tl.trans(matrix)
    return matrix


@triton.jit
def _load_weights(weight: tl.tensor, dtype: tl.constexpr, TRANSPOSE: tl.constexpr, PLAN: tl.constexpr) -> Blocks:
    AREA: tl.constexpr = PLAN.size * PLAN.size
    reset = _load_matrix(weight, dtype, TRANSPOSE, PLAN)
    update = _load_matrix(weight + AREA, dtype, TRANSPOSE, PLAN) if PLAN.blocks == 3 else reset
    return Blocks(reset, update, _load_matrix(weight + (PLAN.blocks - 1) * AREA, dtype, TRANSPOSE, PLAN))


@triton.jit
def _times(vectors: tl.tensor, matrix: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    if PLAN.rows == 1:
        terms = matrix * tl.reshape(vectors, (matrix.shape[0], 1, matrix.shape[2]))
        result = tl.sum(tl.sum(terms, 0), 1)[None, :]
    else:
        result = product(vectors, matrix, None, PLAN)
    return result


@triton.jit
def _pinned(state: tl.tensor, end: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """`state`, unchanged, since `end` is never negative.

    One sample's product needs a quarter of the state in every thread. To save that exchange, the compiler would
    have every thread compute the whole cell for that quarter. It cannot trace a value back through a `while`.
    """
    if PLAN.rows == 1:
        while end < 0:
            state, end = -state, end + 1
    return state


@triton.jit(do_not_specialize=["batch", "length"])
def resident_forward(steps: Steps, io: Forward, weight: tl.tensor, batch: int, length: int, PLAN: tl.constexpr) -> None:
    samples, columns = own_samples(batch, length, PLAN), tl.arange(0, PLAN.columns)
    end = steps_to_run(steps.mask, samples)
    clear_forward(steps, io, samples, end, columns, PLAN)
    weights = _load_weights(weight, io.last.data.dtype.element_ty, True, PLAN)
    biases = load_biases(io, columns, PLAN)
    state = _pinned(load_step(io.first, samples, 0, columns, PLAN), end, PLAN)
    gating = load_gate(steps, samples, 0)
    for step in tl.range(0, end, num_stages=STAGES):
        upcoming = load_gate(steps, samples, step + 1)  # too narrow for the compiler to fetch ahead
        reset = _times(state, weights.reset, PLAN)
        update = _times(state, weights.update, PLAN) if PLAN.blocks == 3 else reset
        from_state = Blocks(reset, update, _times(state, weights.new, PLAN))
        state = step_forward(steps, io, samples, step, columns, gating, biases, state, from_state, PLAN)
        gating = upcoming
    store_step(io.last, samples, 0, columns, PLAN, state)


@triton.jit(do_not_specialize=["batch", "length"])
def resident_backward(
    steps: Steps, grads: Backward, weight: tl.tensor, batch: int, length: int, PLAN: tl.constexpr
) -> None:
    """With one sample in a program, each block of `weight` comes transposed."""
    samples, columns = own_samples(batch, length, PLAN), tl.arange(0, PLAN.columns)
    end = steps_to_run(steps.mask, samples)
    clear_backward(grads, samples, end, PLAN)
    weights = _load_weights(weight, steps.record.data.dtype.element_ty, False, PLAN)
    state_grad = _pinned(load_step(grads.last, samples, 0, columns, PLAN), end, PLAN)
    gating = load_gate(steps, samples, end - 1)
    for done in tl.range(0, end, num_stages=STAGES):
        step = end - 1 - done
        upcoming = load_gate(steps, samples, step - 1)
        state_grad, from_state, gate_grad = step_backward(
            steps, grads, samples, step, columns, gating, state_grad, PLAN
        )
        state_grad += _times(from_state.reset, weights.reset, PLAN) + _times(from_state.new, weights.new, PLAN)
        if PLAN.blocks == 3:
            state_grad += _times(from_state.update, weights.update, PLAN)
        store_gate_grad(grads, samples, step, gate_grad)
        gating = upcoming
    store_step(grads.first, samples, 0, columns, PLAN, state_grad)
