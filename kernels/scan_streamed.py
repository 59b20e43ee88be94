"""The time loop for weights too large for the chip: each step reads them again, in tiles, from the L2 cache.

    forward:   u = h @ W.T + bias;  state = cell(x, u, state)
    backward:  dstate, dx, du = cell'(record, dstate + doutput);  dh += du @ W

A program still takes its samples through all their steps. Their state lives in the two halves of `scan.scratch`:
a phase reads one half and writes the other, a tile of units at a time, and a barrier ends it.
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
from fastmc._kernels.sequences import column_tile, for_run, load_blocks, without_padding
from fastmc._kernels.state_product import streamed_product_backward, streamed_products
from fastmc._kernels.tiles import zeros


@triton.jit
def _copy(source: State, source_half: tl.tensor, target: State, samples: Samples, PLAN: tl.constexpr) -> None:
    for first in tl.range(0, PLAN.size, PLAN.columns, num_stages=1):
        columns = column_tile(first, PLAN.columns)
        state = load_state(source, at_step(samples, source_half), columns, PLAN)
        store_state(target, at_step(samples, 0), columns, state, PLAN)
    tl.debug_barrier()


@triton.jit
def streamed_forward(scan: Scan, io: Forward, samples: Samples, PLAN: tl.constexpr) -> None:
    weight = for_run(scan.weight, samples.run)
    _copy(io.first, 0, scan.scratch, samples, PLAN)
    for count in tl.range(0, samples.end, num_stages=1):
        rows = nth_step(samples, count)
        gating = load_gating(scan, rows, samples.length)
        before, after = at_step(samples, count % 2), at_step(samples, 1 - count % 2)
        for first in tl.range(0, PLAN.size, PLAN.columns, num_stages=1):
            products = streamed_products(scan.scratch.hidden, before, weight, first, PLAN.blocks, PLAN.size, PLAN)
            products = restarted_products(scan, gating, products)
            columns = column_tile(first, PLAN.columns)
            from_state = with_biases(products, load_biases(io.bias, samples.run, columns, PLAN))
            from_input = load_blocks(io.projected, rows, columns, PLAN.size, PLAN.blocks)
            state = restarted(scan, gating, load_state(scan.scratch, before, columns, PLAN))
            state = step_forward(scan, io, rows, columns, gating, from_input, from_state, state, PLAN)
            store_state(scan.scratch, after, columns, state, PLAN)
        tl.debug_barrier()
    _copy(scan.scratch, samples.end % 2, io.last, samples, PLAN)


@triton.jit
def streamed_backward(scan: Scan, grads: Backward, samples: Samples, PLAN: tl.constexpr) -> None:
    weight = for_run(scan.weight, samples.run)
    whole, without_product = at_step(samples, 0), at_step(samples, 1)
    _copy(grads.last, 0, scan.scratch, samples, PLAN)
    for done in tl.range(0, samples.end, num_stages=1):
        rows = nth_step(samples, samples.end - 1 - done)
        gating = load_gating(scan, rows, samples.length)
        gate_grad = zeros(PLAN.rows, PLAN.columns)
        for first in tl.range(0, PLAN.size, PLAN.columns, num_stages=1):
            columns = column_tile(first, PLAN.columns)
            record, output_grad = load_for_backward(scan, grads, rows, columns, PLAN)
            later = load_state(scan.scratch, whole, columns, PLAN)
            earlier, _, by_column = step_backward(grads, rows, columns, gating, record, output_grad, later, PLAN)
            store_state(scan.scratch, without_product, columns, earlier, PLAN)
            gate_grad += by_column
        store_gate_grad(grads, rows, gate_grad)
        tl.debug_barrier()

        kept = without_padding(rows, scan.mask, samples.length)
        for first in tl.range(0, PLAN.size, PLAN.columns, num_stages=1):
            through_weights = streamed_product_backward(
                grads.projections, kept, weight, first, PLAN.blocks, PLAN.last_block, PLAN.size, PLAN
            )
            columns = column_tile(first, PLAN.columns)
            grad = load_state(scan.scratch, without_product, columns, PLAN)
            grad = restarted(scan, gating, State(grad.hidden + through_weights, grad.cell))
            store_state(scan.scratch, whole, columns, grad, PLAN)
        tl.debug_barrier()
    _copy(scan.scratch, 0, grads.first, samples, PLAN)
