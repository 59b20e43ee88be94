"""The time loop's arguments, and the loads and stores around one step of a cell, for a tile of samples and units.

A padded step leaves the state unchanged and outputs zeros. It is computed like any other and then discarded, so that no
load has to wait for the mask. Its activations and its projections' gradients are not written, so whatever reads those
tensors must apply the mask too. `cells.py` defines x, u and K.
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
    load_float,
    load_per_row,
    steps_to_run,
    store,
    store_blocks,
    store_per_row,
    with_valid,
)
from fastmc._kernels.tiles import zeros


class Meta(NamedTuple):
    """The compile-time parameters of a time loop."""

    cell: str  # "gru", "agru", "augru" or "lstm"
    size: int  # H
    blocks: int  # K, the number of the cell's gates
    last_block: int  # the index of du's last block among the gradients that `cell_backward` returns
    precision: str  # `tl.dot`'s input precision
    rows: int  # samples in a program
    columns: int  # outputs in a tile of the weights
    depth: int  # inputs in a tile of the weights
    strip: int  # inputs in a strip of one sample's product; see `state_product.py`
    held: int  # inputs whose weights are loaded once, before the loop
    streamed: bool  # whether the state takes several tiles, and so lives in memory
    transposed: bool  # whether forward gets each block of the weights transposed


class ScanArgs(NamedTuple):
    """The arguments that forward and backward share. The shapes leave out the leading dimension of runs."""

    weight: Directions  # [KH,H]
    gate: Sequences | None  # [B,T,1]
    mask: Any
    activations: Sequences | None  # [B,T,(K+2)H], saved for backward; None in inference
    scratch: State  # float32 [B,2,H] each, for a streamed loop
    restarts: Sequences | None  # int8 [B,T,1]: nonzero where the state is zeroed before the step, even a padded one
    # [B,2,H]: the hidden state in `scratch` again, in half precision, for a streamed forward loop on tensor cores
    rounded: Sequences | None = None


class ForwardArgs(NamedTuple):
    """The inputs and outputs of forward alone."""

    projected: Sequences  # [B,T,KH], with bias_ih added
    bias: Directions  # bias_hh, [KH]
    initial: State  # [B,1,H] each, or None for zeros
    final: State
    states: Sequences | None  # [B,T,H]


class BackwardArgs(NamedTuple):
    """Gradients. `final` and `states` are read, with None for zeros. The others are written unless they are None."""

    final: State
    states: Sequences | None
    projections: Sequences  # [B,T,*], the blocks that `cell_backward` returns
    gate: Sequences | None
    initial: State


class Samples(NamedTuple):
    """The sequences that a program takes through the loop. For one sample, every field is a scalar."""

    run: Any
    indices: Any  # int64 [rows,1]
    exists: Any  # bool [rows,1]: whether the row is within the batch
    length: Any  # T
    end: Any  # Every step from here on is padding.
    reverse: Any  # whether the steps run from last to first


class Gating(NamedTuple):
    """A step's attention gate, mask entry and restart flag, which decide how it changes the state."""

    gate: Any
    mask_entry: Any  # the step's flag or the sample's length, as loaded
    restart: Any


@triton.jit
def one_sample(mask: tl.tensor, length: tl.tensor, reverse: tl.tensor) -> Samples:
    """The sample of this program, in a launch that has a program for each."""
    sample, true = tl.program_id(0).to(tl.int64), tl.full((), 1, tl.int1)
    return Samples(0, sample, true, length, steps_to_run(mask, sample, true, length), reverse)


@triton.jit
def pinned(tile: tl.tensor, samples: Samples) -> tl.tensor:
    """Return `tile` unchanged, in a way that the compiler cannot see through. The loop never runs, as `end` >= 0.

    One sample's product needs much of the state in every thread. To avoid exchanging it between threads, the compiler
    would make each thread recompute the cell for all the units that it needs. It cannot trace a value back through a
    `while`.
    """
    end = samples.end
    while end < 0:
        tile, end = -tile, end + 1
    return tile


@triton.jit
def at_step(samples: Samples, step: tl.tensor) -> Rows:
    return Rows(samples.run, samples.indices, step, samples.exists)


@triton.jit
def nth_step(samples: Samples, count: tl.tensor) -> Rows:
    """The rows of the step that forward takes after `count` others. No row is valid if there is no such step."""
    step = tl.where(samples.reverse, samples.end - 1 - count, count)
    return Rows(samples.run, samples.indices, step, samples.exists & (count >= 0) & (count < samples.end))


@triton.jit
def load_state(tensors: State, rows: Rows, columns: tl.tensor, META: tl.constexpr) -> State:
    hidden = load_float(tensors.hidden, rows, columns, META.size)
    return State(hidden, load_float(tensors.cell, rows, columns, META.size))


@triton.jit
def store_state(tensors: State, rows: Rows, columns: tl.tensor, state: State, META: tl.constexpr) -> None:
    store(tensors.hidden, rows, columns, META.size, state.hidden)
    store(tensors.cell, rows, columns, META.size, state.cell)


@triton.jit
def load_biases(bias: Directions, run: tl.tensor, columns: tl.tensor, META: tl.constexpr) -> tl.tuple:
    biases = ()
    for block in tl.static_range(tl.constexpr(META.blocks)):
        biases += (load_bias(bias, run, block * META.size, columns, META.size),)
    return biases


@triton.jit
def with_biases(products: tl.tuple, biases: tl.tuple) -> tl.tuple:
    sums = ()
    for block in tl.static_range(len(products)):
        sums += (products[block] + biases[block],)
    return sums


@triton.jit
def load_gating(scan: ScanArgs, rows: Rows, length: tl.tensor) -> Gating:
    """This only loads and computes nothing, so a loop can call it a step ahead without waiting for the loads."""
    gate = tl.full((), 1.0, tl.float32) if scan.gate is None else load_per_row(scan.gate, rows)
    if scan.mask is None:
        mask_entry = length
    elif scan.mask.dtype.element_ty == tl.int64:
        mask_entry = tl.load(scan.mask + rows.sample, rows.valid, other=0)
    else:
        flags = scan.mask.to(tl.pointer_type(tl.int8))
        mask_entry = tl.load(flags + rows.sample * length + rows.step, rows.valid, other=0)
    restart = tl.zeros((), tl.int8) if scan.restarts is None else load_per_row(scan.restarts, rows)
    return Gating(gate, mask_entry, restart)


@triton.jit
def restarted(scan: ScanArgs, gating: Gating, state: State) -> State:
    """Zero `state`, or its gradient, for the samples that begin a new sequence at this step."""
    if scan.restarts is not None:
        state = State(tl.where(gating.restart != 0, 0.0, state.hidden), tl.where(gating.restart != 0, 0.0, state.cell))
    return state


@triton.jit
def restarted_products(scan: ScanArgs, gating: Gating, products: tl.tuple) -> tl.tuple:
    """Zero `h @ W.T` for the samples that begin a new sequence, since it was computed from their old state."""
    if scan.restarts is None:
        blocks = products
    else:
        blocks = ()
        for block in tl.static_range(len(products)):
            blocks += (tl.where(gating.restart != 0, 0.0, products[block]),)
    return blocks


@triton.jit
def is_kept_step(gating: Gating, rows: Rows) -> tl.tensor:
    entry = gating.mask_entry
    return rows.valid & (entry != 0 if entry.dtype == tl.int8 else rows.step < entry)


@triton.jit
def _where_kept(kept: tl.tensor, changed: State, unchanged: State) -> State:
    return State(tl.where(kept, changed.hidden, unchanged.hidden), tl.where(kept, changed.cell, unchanged.cell))


@triton.jit
def step_forward(
    scan: ScanArgs,
    io: ForwardArgs,
    rows: Rows,
    columns: tl.tensor,
    gating: Gating,
    from_input: tl.tuple,
    from_state: tl.tuple,
    state: State,
    META: tl.constexpr,
) -> State:
    """Run the cell, store the step's output and activations, and return the next state."""
    kept = is_kept_step(gating, rows)
    next_state, activations = cell_forward(from_input, from_state, state, gating.gate, META)
    store_blocks(scan.activations, with_valid(rows, kept), columns, META.size, activations)
    store(io.states, rows, columns, META.size, tl.where(kept, next_state.hidden, 0.0))
    return _where_kept(kept, next_state, state)


@triton.jit
def load_for_backward(
    scan: ScanArgs, grads: BackwardArgs, rows: Rows, columns: tl.tensor, META: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    """Load the step's saved activations and the gradient of its output."""
    activations = load_blocks(scan.activations, rows, columns, META.size, META.blocks + 2)
    if grads.states is None:
        output_grad = zeros(META.rows, META.columns)
    else:
        output_grad = load(grads.states, rows, columns, META.size)
    return activations, output_grad


@triton.jit
def step_backward(
    grads: BackwardArgs,
    rows: Rows,
    columns: tl.tensor,
    gating: Gating,
    activations: tl.tuple,
    output_grad: tl.tensor,
    state_grad: State,
    META: tl.constexpr,
) -> tuple[State, tl.tuple, tl.tensor]:
    """Run the cell's backward pass and store the projections' gradients.

    Returns the previous state's gradient without the path through u, the blocks of du, and the gate's gradient for each
    unit.
    """
    kept = is_kept_step(gating, rows)
    next_state_grad = State(state_grad.hidden + output_grad.to(tl.float32), state_grad.cell)
    previous_grad, blocks, gate_grad = cell_backward(activations, next_state_grad, gating.gate, META)
    store_blocks(grads.projections, with_valid(rows, kept), columns, META.size, blocks)
    state_projection_grads = ()
    for block in tl.static_range(tl.constexpr(META.blocks)):
        state_projection_grads += (tl.where(kept, blocks[META.last_block if block == META.blocks - 1 else block], 0.0),)
    return _where_kept(kept, previous_grad, state_grad), state_projection_grads, tl.where(kept, gate_grad, 0.0)


@triton.jit
def store_gate_grad(grads: BackwardArgs, rows: Rows, unit_grads: tl.tensor) -> None:
    if grads.gate is not None:
        store_per_row(grads.gate, rows, tl.sum(unit_grads, 1, keep_dims=True))


@triton.jit
def clear_padding(x: Sequences, samples: Samples, WIDTH: tl.constexpr, META: tl.constexpr) -> None:
    """Write zeros at the steps from `samples.end` on, which the loop does not run."""
    if x is not None:
        STEPS: tl.constexpr = 16 if META.rows == 1 else 1
        COLUMNS: tl.constexpr = 1 if WIDTH == 1 else META.columns
        for first_step in range(samples.end, samples.length, STEPS):
            steps = first_step + tl.arange(0, STEPS)[:, None]
            rows = Rows(samples.run, samples.indices, steps, samples.exists & (steps < samples.length))
            for first in range(0, WIDTH, COLUMNS):
                store(x, rows, column_tile(first, COLUMNS), WIDTH, 0.0)
