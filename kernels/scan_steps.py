"""What one step of the time loop reads and writes, around the cell's arithmetic, for a tile of samples and units.

A padded step leaves the state alone and shows as zeros. It is computed like any other and then dropped, so that
no load has to wait for the mask. It leaves no record and no gradient of the projections: whatever reads those
reads the mask too.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastmc._kernels.cells import State, cell_backward, cell_forward
from fastmc._kernels.sequences import (
    Directions,
    Rows,
    Sequences,
    column_tile,
    load,
    load_bias,
    load_blocks,
    load_entries,
    load_float,
    only,
    store,
    store_blocks,
    store_entries,
)
from fastmc._kernels.tiles import zeros


class Plan(NamedTuple):
    """What a time loop is compiled for."""

    cell: str  # "gru", "agru", "augru" or "lstm"
    size: int  # H
    blocks: int  # K, the cell's gates
    last_block: int  # where the gradient of u's last block is, among those that the cell returns
    precision: str
    rows: int  # samples in a program
    columns: int  # outputs in a tile of the weights
    depth: int  # inputs in a tile of the weights
    strip: int  # inputs in a strip, for one sample's product
    held: int  # inputs whose weights are loaded once, before the loop
    streamed: bool  # whether the state takes several tiles, and so lives in memory
    transposed: bool  # whether forward gets each block of the weights transposed


class Scan(NamedTuple):
    """What both forward and backward use. The shapes leave out the runs."""

    weight: Directions  # [KH,H]
    gate: Sequences | None  # [B,T,1]
    mask: Any
    record: Sequences | None  # [B,T,(K+2)H]
    scratch: State  # float32 [B,2,H] each, for a streamed loop
    restarts: Sequences | None  # int8 [B,T,1]: where the state is zeroed before the step, be it padded or not


class Forward(NamedTuple):
    projected: Sequences  # [B,T,KH], with bias_ih added
    bias: Directions  # bias_hh, [KH]
    first: State  # [B,1,H] each, or None for zeros
    last: State
    states: Sequences | None  # [B,T,H]


class Backward(NamedTuple):
    """Gradients. The first two are read, with None for zeros, and the rest are written unless they are None."""

    last: State
    states: Sequences | None
    projections: Sequences  # [B,T,*], the blocks that `cell_backward` returns
    gate: Sequences | None
    first: State


class Samples(NamedTuple):
    """The sequences that a program takes through the loop. For one sample, every field is a scalar."""

    run: Any
    indices: Any  # int64 [rows,1]
    exists: Any  # [rows,1]
    length: Any
    end: Any  # Every step from here on is padding.
    reverse: Any


class Gating(NamedTuple):
    """What decides how far a step moves the state."""

    gate: Any
    mask_entry: Any  # the step's flag or the sample's length, as loaded
    restart: Any


@triton.jit
def at_step(samples: Samples, step: tl.tensor) -> Rows:
    return Rows(samples.run, samples.indices, step, samples.exists)


@triton.jit
def nth_step(samples: Samples, count: tl.tensor) -> Rows:
    """The step that forward takes after `count` others. No row is wanted if there is no such step."""
    step = tl.where(samples.reverse, samples.end - 1 - count, count)
    return Rows(samples.run, samples.indices, step, samples.exists & (count >= 0) & (count < samples.end))


@triton.jit
def load_state(tensors: State, rows: Rows, columns: tl.tensor, PLAN: tl.constexpr) -> State:
    hidden = load_float(tensors.hidden, rows, columns, PLAN.size)
    return State(hidden, load_float(tensors.cell, rows, columns, PLAN.size))


@triton.jit
def store_state(tensors: State, rows: Rows, columns: tl.tensor, state: State, PLAN: tl.constexpr) -> None:
    store(tensors.hidden, rows, columns, PLAN.size, state.hidden)
    store(tensors.cell, rows, columns, PLAN.size, state.cell)


@triton.jit
def load_biases(bias: Directions, run: tl.tensor, columns: tl.tensor, PLAN: tl.constexpr) -> tl.tuple:
    biases = ()
    for block in tl.static_range(tl.constexpr(PLAN.blocks)):
        biases += (load_bias(bias, run, block * PLAN.size, columns, PLAN.size),)
    return biases


@triton.jit
def with_biases(products: tl.tuple, biases: tl.tuple) -> tl.tuple:
    sums = ()
    for block in tl.static_range(len(products)):
        sums += (products[block] + biases[block],)
    return sums


@triton.jit
def load_gating(scan: Scan, rows: Rows, length: tl.tensor) -> Gating:
    """Nothing is computed from what is loaded, so a loop can call this a step early and not wait for it."""
    gate = tl.full((), 1.0, tl.float32) if scan.gate is None else load_entries(scan.gate, rows)
    if scan.mask is None:
        mask_entry = length
    elif scan.mask.dtype.element_ty == tl.int64:
        mask_entry = tl.load(scan.mask + rows.sample, rows.wanted, other=0)
    else:
        flags = scan.mask.to(tl.pointer_type(tl.int8))
        mask_entry = tl.load(flags + rows.sample * length + rows.step, rows.wanted, other=0)
    restart = tl.zeros((), tl.int8) if scan.restarts is None else load_entries(scan.restarts, rows)
    return Gating(gate, mask_entry, restart)


@triton.jit
def restarted(scan: Scan, gating: Gating, state: State) -> State:
    """`state`, or its gradient, with zeros for the samples that start anew at this step."""
    if scan.restarts is not None:
        state = State(tl.where(gating.restart != 0, 0.0, state.hidden), tl.where(gating.restart != 0, 0.0, state.cell))
    return state


@triton.jit
def restarted_products(scan: Scan, gating: Gating, products: tl.tuple) -> tl.tuple:
    """The products of a restarted state, given those of the state as it was."""
    if scan.restarts is None:
        blocks = products
    else:
        blocks = ()
        for block in tl.static_range(len(products)):
            blocks += (tl.where(gating.restart != 0, 0.0, products[block]),)
    return blocks


@triton.jit
def _is_kept(gating: Gating, rows: Rows) -> tl.tensor:
    entry = gating.mask_entry
    return rows.wanted & (entry != 0 if entry.dtype == tl.int8 else rows.step < entry)


@triton.jit
def _where_kept(kept: tl.tensor, changed: State, unchanged: State) -> State:
    return State(tl.where(kept, changed.hidden, unchanged.hidden), tl.where(kept, changed.cell, unchanged.cell))


@triton.jit
def step_forward(
    scan: Scan,
    io: Forward,
    rows: Rows,
    columns: tl.tensor,
    gating: Gating,
    from_input: tl.tuple,
    from_state: tl.tuple,
    state: State,
    PLAN: tl.constexpr,
) -> State:
    """The next state."""
    kept = _is_kept(gating, rows)
    moved, record = cell_forward(from_input, from_state, state, gating.gate, PLAN)
    store_blocks(scan.record, only(rows, kept), columns, PLAN.size, record)
    store(io.states, rows, columns, PLAN.size, tl.where(kept, moved.hidden, 0.0))
    return _where_kept(kept, moved, state)


@triton.jit
def load_for_backward(
    scan: Scan, grads: Backward, rows: Rows, columns: tl.tensor, PLAN: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    """The step's record, and the gradient of its output."""
    record = load_blocks(scan.record, rows, columns, PLAN.size, PLAN.blocks + 2)
    if grads.states is None:
        output_grad = zeros(PLAN.rows, PLAN.columns)
    else:
        output_grad = load(grads.states, rows, columns, PLAN.size)
    return record, output_grad


@triton.jit
def step_backward(
    grads: Backward,
    rows: Rows,
    columns: tl.tensor,
    gating: Gating,
    record: tl.tuple,
    output_grad: tl.tensor,
    state_grad: State,
    PLAN: tl.constexpr,
) -> tuple[State, tl.tuple, tl.tensor]:
    """The gradients of the earlier state, less the path through u; of u; and of the gate, for each column."""
    kept = _is_kept(gating, rows)
    moved_grad = State(state_grad.hidden + output_grad.to(tl.float32), state_grad.cell)
    earlier_grad, blocks, gate_grad = cell_backward(record, moved_grad, gating.gate, PLAN)
    store_blocks(grads.projections, only(rows, kept), columns, PLAN.size, blocks)
    from_state = ()
    for block in tl.static_range(tl.constexpr(PLAN.blocks)):
        from_state += (tl.where(kept, blocks[PLAN.last_block if block == PLAN.blocks - 1 else block], 0.0),)
    return _where_kept(kept, earlier_grad, state_grad), from_state, tl.where(kept, gate_grad, 0.0)


@triton.jit
def store_gate_grad(grads: Backward, rows: Rows, by_column: tl.tensor) -> None:
    if grads.gate is not None:
        store_entries(grads.gate, rows, tl.sum(by_column, 1, keep_dims=True))


@triton.jit
def clear_padding(x: Sequences, samples: Samples, WIDTH: tl.constexpr, PLAN: tl.constexpr) -> None:
    """Write zeros at the steps that the loop does not run."""
    if x is not None:
        STEPS: tl.constexpr = 16 if PLAN.rows == 1 else 1
        COLUMNS: tl.constexpr = 1 if WIDTH == 1 else PLAN.columns
        for first_step in range(samples.end, samples.length, STEPS):
            steps = first_step + tl.arange(0, STEPS)[:, None]
            rows = Rows(samples.run, samples.indices, steps, samples.exists & (steps < samples.length))
            for first in range(0, WIDTH, COLUMNS):
                store(x, rows, column_tile(first, COLUMNS), WIDTH, 0.0)
