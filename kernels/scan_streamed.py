"""The time loop for weights too large to stay on a multiprocessor. Each step streams them from the L2 cache in tiles.

    forward:   u = h @ W.T + bias;  state = cell(x, u, state)
    backward:  dstate, dx, du = cell_backward(activations, dstate + doutput);  dh += du @ W

A program still takes its samples through all their steps. Their state is double-buffered in `scan.scratch`, whose two
halves are addressed as steps 0 and 1. Each phase reads one half and writes the other, a tile of units at a time, and
ends with a barrier. Forward has one phase in a step. Backward has two: the cell, and then the product with W.

In half precision, forward also keeps a rounded copy of the hidden state. Its tiles go straight to the tensor cores, in
a layout without bank conflicts, whereas float32 ones would have to be read from shared memory, rounded and put back.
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
    restarted,
    restarted_products,
    step_backward,
    step_forward,
    store_gate_grad,
    store_state,
    with_biases,
)
from fastmc._kernels.sequences import Sequences, column_tile, for_run, load_blocks, store, without_padding
from fastmc._kernels.state_product import streamed_product_backward, streamed_products
from fastmc._kernels.tiles import zeros


@triton.jit
def _copy_state(
    source: State, source_half: tl.tensor, target: State, rounded: Sequences, samples: Samples, META: tl.constexpr
) -> None:
    """Copy the state at step `source_half` of `source` to step 0 of `target`, and of `rounded` unless that is None."""
    for first in tl.range(0, META.size, META.columns, num_stages=1):
        columns = column_tile(first, META.columns)
        state = load_state(source, at_step(samples, source_half), columns, META)
        store_state(target, at_step(samples, 0), columns, state, META)
        store(rounded, at_step(samples, 0), columns, META.size, state.hidden)
    tl.debug_barrier()


@triton.jit
def streamed_forward(scan: ScanArgs, io: ForwardArgs, samples: Samples, META: tl.constexpr) -> None:
    weight = for_run(scan.weight, samples.run)
    _copy_state(io.initial, 0, scan.scratch, scan.rounded, samples, META)
    operand = scan.scratch.hidden if scan.rounded is None else scan.rounded
    for count in tl.range(0, samples.end, num_stages=1):
        rows = nth_step(samples, count)
        gating = load_gating(scan, rows, samples.length)
        before, after = at_step(samples, count % 2), at_step(samples, 1 - count % 2)
        for first in tl.range(0, META.size, META.columns, num_stages=1):
            products = streamed_products(operand, before, weight, first, META.blocks, META.size, META)
            products = restarted_products(scan, gating, products)
            columns = column_tile(first, META.columns)
            from_state = with_biases(products, load_biases(io.bias, samples.run, columns, META))
            from_input = load_blocks(io.projected, rows, columns, META.size, META.blocks)
            state = restarted(scan, gating, load_state(scan.scratch, before, columns, META))
            state = step_forward(scan, io, rows, columns, gating, from_input, from_state, state, META)
            store_state(scan.scratch, after, columns, state, META)
            store(scan.rounded, after, columns, META.size, state.hidden)
        tl.debug_barrier()
    _copy_state(scan.scratch, samples.end % 2, io.final, None, samples, META)


@triton.jit
def streamed_backward(scan: ScanArgs, grads: BackwardArgs, samples: Samples, META: tl.constexpr) -> None:
    weight = for_run(scan.weight, samples.run)
    complete_half, partial_half = at_step(samples, 0), at_step(samples, 1)
    _copy_state(grads.final, 0, scan.scratch, None, samples, META)
    for done in tl.range(0, samples.end, num_stages=1):
        rows = nth_step(samples, samples.end - 1 - done)
        gating = load_gating(scan, rows, samples.length)
        gate_grad = zeros(META.rows, META.columns)
        for first in tl.range(0, META.size, META.columns, num_stages=1):
            columns = column_tile(first, META.columns)
            activations, output_grad = load_for_backward(scan, grads, rows, columns, META)
            next_state_grad = load_state(scan.scratch, complete_half, columns, META)
            previous_grad, _, unit_grads = step_backward(
                grads, rows, columns, gating, activations, output_grad, next_state_grad, META
            )
            store_state(scan.scratch, partial_half, columns, previous_grad, META)
            gate_grad += unit_grads
        store_gate_grad(grads, rows, gate_grad)
        tl.debug_barrier()

        kept = without_padding(rows, scan.mask, samples.length)
        for first in tl.range(0, META.size, META.columns, num_stages=1):
            through_weights = streamed_product_backward(
                grads.projections, kept, weight, first, META.blocks, META.last_block, META.size, META
            )
            columns = column_tile(first, META.columns)
            grad = load_state(scan.scratch, partial_half, columns, META)
            grad = restarted(scan, gating, State(grad.hidden + through_weights, grad.cell))
            store_state(scan.scratch, complete_half, columns, grad, META)
        tl.debug_barrier()
    _copy_state(scan.scratch, 0, grads.initial, None, samples, META)
