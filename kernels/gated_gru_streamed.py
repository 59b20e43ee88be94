"""The gated GRU's time loop, for weights too large for the chip: each step reads them again, in tiles, from L2.

A program still takes its samples through all their steps. Their state lives in `scratch`, float32 [B,2,H]: a
phase reads one half and writes the other, and a barrier ends it.
"""

import triton
import triton.language as tl

from fastmc._kernels.gated_gru_cell import (
    Backward,
    Blocks,
    Forward,
    Samples,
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
from fastmc._kernels.tiles import View, load_at, product, zeros


@triton.jit
def _add_product(
    vectors: tl.tensor,
    weight: tl.tensor,
    block: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    total: tl.tensor,
    PLAN: tl.constexpr,
) -> tl.tensor:
    starts = weight + (block * PLAN.size + inputs) * PLAN.size
    return product(vectors, load_at(starts, inputs < PLAN.size, outputs, PLAN.size), total, PLAN)


@triton.jit
def _copy(source: View, source_half: tl.tensor, target: View, samples: Samples, PLAN: tl.constexpr) -> None:
    for first in range(0, PLAN.size, PLAN.columns):
        columns = first + tl.arange(0, PLAN.columns)
        store_step(target, samples, 0, columns, PLAN, load_step(source, samples, source_half, columns, PLAN))
    tl.debug_barrier()


@triton.jit(do_not_specialize=["batch", "length"])
def streamed_forward(
    steps: Steps, io: Forward, weight: tl.tensor, scratch: View, batch: int, length: int, PLAN: tl.constexpr
) -> None:
    """Each block of `weight` comes transposed, and in the call's dtype."""
    samples = own_samples(batch, length, PLAN)
    end = steps_to_run(steps.mask, samples)
    for first in range(0, PLAN.size, PLAN.columns):
        clear_forward(steps, io, samples, end, first + tl.arange(0, PLAN.columns), PLAN)
    _copy(io.first, 0, scratch, samples, PLAN)
    for step in tl.range(0, end, num_stages=1):
        gating, half = load_gate(steps, samples, step), step % 2
        for first in tl.range(0, PLAN.size, PLAN.columns, num_stages=1):
            columns = first + tl.arange(0, PLAN.columns)
            reset = zeros(PLAN.rows, PLAN.columns)
            update, new = reset, reset
            for start in range(0, PLAN.size, PLAN.depth):
                inputs = start + tl.arange(0, PLAN.depth)
                some = load_step(scratch, samples, half, inputs, PLAN)
                reset = _add_product(some, weight, 0, inputs, columns, reset, PLAN)
                if PLAN.blocks == 3:
                    update = _add_product(some, weight, 1, inputs, columns, update, PLAN)
                new = _add_product(some, weight, PLAN.blocks - 1, inputs, columns, new, PLAN)
            state, biases = load_step(scratch, samples, half, columns, PLAN), load_biases(io, columns, PLAN)
            from_state = Blocks(reset, update, new)
            state = step_forward(steps, io, samples, step, columns, gating, biases, state, from_state, PLAN)
            store_step(scratch, samples, 1 - half, columns, PLAN, state)
        tl.debug_barrier()
    _copy(scratch, end % 2, io.last, samples, PLAN)


@triton.jit(do_not_specialize=["batch", "length"])
def streamed_backward(
    steps: Steps, grads: Backward, weight: tl.tensor, scratch: View, batch: int, length: int, PLAN: tl.constexpr
) -> None:
    """`weight` is in the call's dtype."""
    samples = own_samples(batch, length, PLAN)
    end = steps_to_run(steps.mask, samples)
    clear_backward(grads, samples, end, PLAN)
    _copy(grads.last, 0, scratch, samples, PLAN)
    for done in tl.range(0, end, num_stages=1):
        step = end - 1 - done
        gating = load_gate(steps, samples, step)
        gate_grad = zeros(PLAN.rows, PLAN.columns)
        for first in range(0, PLAN.size, PLAN.columns):
            columns = first + tl.arange(0, PLAN.columns)
            state_grad = load_step(scratch, samples, 0, columns, PLAN)
            state_grad, _, more = step_backward(steps, grads, samples, step, columns, gating, state_grad, PLAN)
            store_step(scratch, samples, 1, columns, PLAN, state_grad)
            gate_grad += more
        store_gate_grad(grads, samples, step, gate_grad)
        tl.debug_barrier()

        for first in tl.range(0, PLAN.size, PLAN.columns, num_stages=1):
            columns = first + tl.arange(0, PLAN.columns)
            total = zeros(PLAN.rows, PLAN.columns)
            for start in range(0, PLAN.size, PLAN.depth):
                inputs = start + tl.arange(0, PLAN.depth)
                for block in tl.static_range(tl.constexpr(PLAN.blocks)):
                    # The gradient of u_n is stored one block after that of x_n.
                    some = load_step(
                        grads.projected,
                        samples,
                        step,
                        inputs,
                        PLAN,
                        block + (block + 1) // PLAN.blocks,
                        PLAN.blocks + 1,
                    )
                    total = _add_product(some, weight, block, inputs, columns, total, PLAN)
            store_step(scratch, samples, 0, columns, PLAN, total + load_step(scratch, samples, 1, columns, PLAN))
        tl.debug_barrier()
    _copy(scratch, 0, grads.first, samples, PLAN)
