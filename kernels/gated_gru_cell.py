"""One step of the gated GRU, and what it reads and writes, for a tile of samples and columns.

    reset = sigmoid(x_r + u_r)    update = sigmoid(x_z + u_z)    new = tanh(x_n + reset * u_n)
    state += gate * share * (new - state)

x is the projected input and u the projected state. `share` is 1 - update, 1 or update, by mode.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastmc._kernels.tiles import View, is_kept, load_at, load_vector, row_start, store_at, tanh, zeros

FLAGS = tl.constexpr(128)  # positions of a mask in a tile


class Plan(NamedTuple):
    """What a gated GRU kernel is compiled for."""

    size: int  # H
    precision: str
    mode: str
    blocks: int  # K: 2 for "agru", else 3
    rows: int  # samples in a program
    columns: int  # columns of the state in a tile
    depth: int  # terms in a step of a product's sum


class Steps(NamedTuple):
    gate: Any  # [B,T]
    mask: Any
    # [B,T,(K+2)H] or None: the K activations, u_n, and the state before the step, which is 0 in the padding.
    record: View | None


class Forward(NamedTuple):
    projected: View  # [B,T,KH], without a bias
    bias_ih: Any
    bias_hh: Any
    first: View | None  # [B,H]
    last: View  # [B,H]
    states: View | None  # [B,T,H]


class Backward(NamedTuple):
    """Gradients."""

    last: View | None
    states: View | None
    projected: View  # [B,T,(K+1)H]: of x, then of u_n. The other blocks of u have those of x
    gate: Any  # [B,T]
    first: View | None


class Blocks(NamedTuple):
    """Something for each gate. In "agru", `update` is a stand-in."""

    reset: Any
    update: Any
    new: Any


class Biases(NamedTuple):
    outer: Blocks  # added to x
    inner: Any  # added to u_n


class Gating(NamedTuple):
    gate: Any  # [rows, 1]
    kept: Any


class Samples(NamedTuple):
    indices: Any  # int64 [rows]; a valid index stands in where no sample exists
    exist: Any  # [rows]
    length: Any


@triton.jit
def own_samples(batch: int, length: int, PLAN: tl.constexpr) -> Samples:
    indices = tl.program_id(0).to(tl.int64) * PLAN.rows + tl.arange(0, PLAN.rows)
    return Samples(tl.minimum(indices, batch - 1), indices < batch, length)


@triton.jit
def steps_to_run(mask: tl.tensor, samples: Samples) -> tl.tensor:
    """One past the last step that any of the samples keeps."""
    end = samples.length
    if mask is not None:
        if mask.dtype.element_ty == tl.int64:
            longest = tl.max(tl.load(mask + samples.indices, samples.exist, other=0), 0)
            end = tl.minimum(tl.maximum(longest, 0), samples.length).to(tl.int32)
        else:
            end = end * 0
            for start in range(0, samples.length, FLAGS):
                steps = start + tl.arange(0, FLAGS)[None, :]
                inside = samples.exist[:, None] & (steps < samples.length)
                kept = is_kept(mask, samples.indices[:, None], steps, samples.length, inside)
                end = tl.maximum(end, tl.max(tl.max(tl.where(kept, steps + 1, 0), 1), 0))
    return end


@triton.jit
def load_gate(steps: Steps, samples: Samples, step: tl.tensor) -> Gating:
    """`step` may be out of range."""
    indices, inside = samples.indices[:, None], samples.exist[:, None] & (step >= 0) & (step < samples.length)
    gate = tl.load(steps.gate + indices * samples.length + step, inside, other=0.0)
    return Gating(gate, is_kept(steps.mask, indices, step, samples.length, inside))


@triton.jit
def load_step(
    view: View,
    samples: Samples,
    step: tl.tensor,
    columns: tl.tensor,
    PLAN: tl.constexpr,
    block: tl.tensor = 0,
    BLOCKS: tl.constexpr = 1,
) -> tl.tensor:
    """Float32 [rows, columns]; zeros if `view` is None."""
    if view is None:
        tile = zeros(PLAN.rows, columns.shape[0])
    else:
        starts = row_start(view, samples.indices, step, PLAN.size, BLOCKS) + block * PLAN.size
        tile = load_at(starts, samples.exist, columns, PLAN.size).to(tl.float32)
    return tile


@triton.jit
def store_step(
    view: View,
    samples: Samples,
    step: tl.tensor,
    columns: tl.tensor,
    PLAN: tl.constexpr,
    tile: tl.tensor,
    block: tl.tensor = 0,
    BLOCKS: tl.constexpr = 1,
) -> None:
    """Does nothing if `view` is None."""
    if view is not None:
        starts = row_start(view, samples.indices, step, PLAN.size, BLOCKS) + block * PLAN.size
        store_at(starts, samples.exist, columns, PLAN.size, tile)


@triton.jit
def _load_blocks(
    view: View, samples: Samples, step: tl.tensor, columns: tl.tensor, PLAN: tl.constexpr, BLOCKS: tl.constexpr
) -> Blocks:
    reset = load_step(view, samples, step, columns, PLAN, 0, BLOCKS)
    update = load_step(view, samples, step, columns, PLAN, 1, BLOCKS) if PLAN.blocks == 3 else reset
    return Blocks(reset, update, load_step(view, samples, step, columns, PLAN, PLAN.blocks - 1, BLOCKS))


@triton.jit
def _store_blocks(
    view: View,
    samples: Samples,
    step: tl.tensor,
    columns: tl.tensor,
    PLAN: tl.constexpr,
    tiles: Blocks,
    inner: tl.tensor,
    BLOCKS: tl.constexpr,
) -> None:
    store_step(view, samples, step, columns, PLAN, tiles.reset, 0, BLOCKS)
    if PLAN.blocks == 3:
        store_step(view, samples, step, columns, PLAN, tiles.update, 1, BLOCKS)
    store_step(view, samples, step, columns, PLAN, tiles.new, PLAN.blocks - 1, BLOCKS)
    store_step(view, samples, step, columns, PLAN, inner, PLAN.blocks, BLOCKS)


@triton.jit
def _bias(bias: tl.tensor, block: tl.constexpr, columns: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    return 0.0 if bias is None else load_vector(bias + block * PLAN.size, columns, PLAN.size)


@triton.jit
def load_biases(io: Forward, columns: tl.tensor, PLAN: tl.constexpr) -> Biases:
    reset = _bias(io.bias_ih, 0, columns, PLAN) + _bias(io.bias_hh, 0, columns, PLAN)
    update = _bias(io.bias_ih, 1, columns, PLAN) + _bias(io.bias_hh, 1, columns, PLAN)
    new = _bias(io.bias_ih, PLAN.blocks - 1, columns, PLAN)
    return Biases(Blocks(reset, update, new), _bias(io.bias_hh, PLAN.blocks - 1, columns, PLAN))


@triton.jit
def _share(update: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    return 1.0 if PLAN.mode == "agru" else (update if PLAN.mode == "augru" else 1 - update)


@triton.jit
def step_forward(
    steps: Steps,
    io: Forward,
    samples: Samples,
    step: tl.tensor,
    columns: tl.tensor,
    gating: Gating,
    biases: Biases,
    state: tl.tensor,
    from_state: Blocks,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """The next state. Padded steps are computed too, and dropped, so that no load waits for the mask."""
    gate, kept = gating
    bias, inner_bias = biases
    from_input = _load_blocks(io.projected, samples, step, columns, PLAN, PLAN.blocks)
    reset = tl.sigmoid(from_input.reset + bias.reset + from_state.reset)
    update = tl.sigmoid(from_input.update + bias.update + from_state.update)
    inner = from_state.new + inner_bias
    new = tanh(from_input.new + bias.new + reset * inner)
    moved = state + gate.to(tl.float32) * _share(update, PLAN) * (new - state)

    _store_blocks(steps.record, samples, step, columns, PLAN, Blocks(reset, update, new), inner, PLAN.blocks + 2)
    store_step(steps.record, samples, step, columns, PLAN, tl.where(kept, state, 0.0), PLAN.blocks + 1, PLAN.blocks + 2)
    store_step(io.states, samples, step, columns, PLAN, tl.where(kept, moved, 0.0))
    return tl.where(kept, moved, state)


@triton.jit
def step_backward(
    steps: Steps,
    grads: Backward,
    samples: Samples,
    step: tl.tensor,
    columns: tl.tensor,
    gating: Gating,
    state_grad: tl.tensor,
    PLAN: tl.constexpr,
) -> tuple[tl.tensor, Blocks, tl.tensor]:
    """The gradients of the earlier state, not counting the path through u; of u; and of the gate, by column."""
    gate, kept = gating
    gate = gate.to(tl.float32)
    reset, update, new = _load_blocks(steps.record, samples, step, columns, PLAN, PLAN.blocks + 2)
    inner = load_step(steps.record, samples, step, columns, PLAN, PLAN.blocks, PLAN.blocks + 2)
    distance = new - load_step(steps.record, samples, step, columns, PLAN, PLAN.blocks + 1, PLAN.blocks + 2)
    moved_grad = state_grad
    if grads.states is not None:
        moved_grad += load_step(grads.states, samples, step, columns, PLAN)

    share = _share(update, PLAN)
    taken = moved_grad * gate * share
    new_grad = taken * (1 - new * new)
    update_grad = moved_grad * gate * distance * update * (1 - update)
    update_grad = tl.where(kept, update_grad if PLAN.mode == "augru" else -update_grad, 0.0)
    reset_grad = tl.where(kept, new_grad * inner * reset * (1 - reset), 0.0)
    inner_grad = tl.where(kept, new_grad * reset, 0.0)
    input_grads = Blocks(reset_grad, update_grad, tl.where(kept, new_grad, 0.0))
    _store_blocks(grads.projected, samples, step, columns, PLAN, input_grads, inner_grad, PLAN.blocks + 1)
    return (
        tl.where(kept, moved_grad - taken, state_grad),
        Blocks(reset_grad, update_grad, inner_grad),
        tl.where(kept, moved_grad * share * distance, 0.0),
    )


@triton.jit
def store_gate_grad(grads: Backward, samples: Samples, step: tl.tensor, by_column: tl.tensor) -> None:
    tl.store(grads.gate + samples.indices * samples.length + step, tl.sum(by_column, 1), samples.exist)


@triton.jit
def clear_forward(
    steps: Steps, io: Forward, samples: Samples, end: tl.tensor, columns: tl.tensor, PLAN: tl.constexpr
) -> None:
    """Write the zeros of the steps that did not run."""
    nothing = zeros(PLAN.rows, PLAN.columns)
    for step in range(end, samples.length):
        store_step(steps.record, samples, step, columns, PLAN, nothing, PLAN.blocks + 1, PLAN.blocks + 2)
        store_step(io.states, samples, step, columns, PLAN, nothing)


@triton.jit
def clear_backward(grads: Backward, samples: Samples, end: tl.tensor, PLAN: tl.constexpr) -> None:
    nothing = zeros(PLAN.rows, PLAN.columns)
    for step in range(end, samples.length):
        tl.store(grads.gate + samples.indices * samples.length + step, 0.0, samples.exist)
        for first in range(0, PLAN.size, PLAN.columns):
            columns = first + tl.arange(0, PLAN.columns)
            _store_blocks(
                grads.projected,
                samples,
                step,
                columns,
                PLAN,
                Blocks(nothing, nothing, nothing),
                nothing,
                PLAN.blocks + 1,
            )
