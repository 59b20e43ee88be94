"""Launches the time loop that the gated GRU, the GRU and the LSTM share. `kernels/scan.py` gives the formulas."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastmc._kernels import scan, scan_steps
from fastmc._kernels.cells import State
from fastmc._kernels.scan_steps import BackwardArgs, ForwardArgs, ScanArgs
from fastmc.backends.triton import launch as gpu
from fastmc.backends.triton import linear
from fastmc.backends.triton.launch import (
    ALL_REGISTERS,
    Config,
    arithmetic,
    cdiv,
    dense,
    empty_float32,
    launch,
    precision,
)
from fastmc.backends.triton.scan_tiles import GATES, LARGEST_FUSED_INPUT, LoopTiles, loop_tiles
from fastmc.backends.triton.sequences import (
    addressable,
    directions,
    optional_sequences,
    padded_rows,
    sequences,
    with_common_dtype,
)
from fastmc.backends.triton.sums import Reduction, add_up, transposed
from fastmc.cells import CellWeights
from fastmc.reference.masks import kept

_REGISTERS_PER_PROGRAM = 65536


class Layer(NamedTuple):
    """The inputs of a layer with N directions, or their gradients, which are None where they are not needed."""

    cell: str  # "gru", "agru", "augru" or "lstm"
    input: Tensor  # [B,T,I]
    gate: Tensor | None  # [B,T]
    mask: Tensor | None
    h0: Tensor | None  # [N,B,H]
    c0: Tensor | None
    directions: Sequence[CellWeights]
    reset: Tensor | None = None  # bool [B,T]


class Results(NamedTuple):
    """A layer's outputs, or their gradients."""

    states: Tensor | None  # [B,T,NH]
    h_n: Tensor | None  # [N,B,H]
    c_n: Tensor | None = None


def loop_meta(cell: str, size: int, dtype: torch.dtype, tiles: LoopTiles) -> scan_steps.Meta:
    gates, streamed = GATES[cell], tiles.held == 0
    linear.check_addressable(gates * size, size)
    return scan_steps.Meta(
        cell=cell,
        size=size,
        blocks=gates,
        last_block=gates - 1 if cell == "lstm" else gates,
        precision=precision(arithmetic(dtype)),
        rows=tiles.rows,
        columns=tiles.columns,
        depth=tiles.depth,
        strip=tiles.strip,
        held=tiles.held,
        streamed=streamed,
        transposed=streamed and tiles.rows > 1,
    )


def allocate_activations(input: Tensor, cell: str, size: int, runs: int) -> Tensor:
    """Allocate the activations that forward saves for backward, which `kernels/cells.py` lists."""
    return padded_rows(input, runs, input.shape[0], input.shape[1], (GATES[cell] + 2) * size)


def allocate_projection_grads(activations: Tensor, meta: scan_steps.Meta) -> Tensor:
    width = (meta.last_block + 1) * meta.size
    return padded_rows(activations, *activations.shape[:3], width)[..., :width]


def scratch(like: Tensor, runs: int, meta: scan_steps.Meta) -> State:
    """Allocate a streamed loop's double-buffered state. Other loops need none. `like` has the batch first."""
    needed = meta.streamed, meta.streamed and meta.cell == "lstm"
    return State(*(sequences(empty_float32(like, runs, len(like), 2, meta.size)) if x else None for x in needed))


def cell_weight_grads(
    grads: Sequence[CellWeights],
    projection_grads: Tensor,
    input: Tensor,
    hidden: Tensor,
    mask: Tensor | None,
    cell: str,
) -> list[Reduction]:
    """Launch the partial sums of a cell's parameter gradients, and return the reductions that complete them.

    `hidden` is the state before each step. `grads` has an entry for each run of `projection_grads` [runs,B,T,*], or a
    single one that all runs add to.
    """
    size = hidden.shape[-1]
    rows = GATES[cell] * size
    # A GRU's candidate has two gradients, dx_n and then du_n. The recurrent weight's gradient skips dx_n.
    dx_n_columns = range(0) if cell == "lstm" else range(rows - size, rows)
    layers = [
        ([(x.weight_ih, x.bias_ih) for x in grads], projection_grads[..., :rows], input, range(0)),
        ([(x.weight_hh, x.bias_hh) for x in grads], projection_grads, hidden, dx_n_columns),
    ]
    reductions: list[Reduction] = []
    for targets, output_grad, values, skipped in layers:
        if all(weight is None and bias is None for weight, bias in targets):
            continue
        partial = linear.weight_gradient(output_grad, values, mask, skipped=skipped)
        for run, (weight, bias) in enumerate(targets):
            parts = partial.flatten(0, 1) if len(targets) == 1 else partial[:, run]
            reductions += [Reduction(weight, parts[..., :-1]), Reduction(bias, parts[..., -1])]
    return reductions


def _tiles(layer: Layer, backward: bool) -> LoopTiles:
    size, count = layer.directions[0].weight_hh.shape[1], len(layer.input) * len(layer.directions)
    kind, shared_memory = arithmetic(layer.input.dtype), gpu.shared_memory(layer.input.device)
    return loop_tiles(layer.cell, size, kind, shared_memory, count, backward)


def _config(meta: scan_steps.Meta, tiles: LoopTiles, projection: Config | None = None) -> Config:
    registers = min(ALL_REGISTERS, _REGISTERS_PER_PROGRAM // (32 * tiles.warps))
    if projection is None:
        return Config(scan.Meta(meta, None), tiles.warps, tiles.stages, registers)
    return Config(scan.Meta(meta, projection.meta), tiles.warps, projection.stages, registers)


def _restarts(layer: Layer) -> Tensor | None:
    """Turn `reset` into int8 [runs,B,T,1], which marks the steps before which each direction zeroes its state."""
    if layer.reset is None:
        return None
    is_kept = kept(layer.mask, layer.input, "mask")
    starts = layer.reset & is_kept
    restarts = starts.new_zeros((len(layer.directions), *starts.shape), dtype=torch.int8)
    restarts[0] = starts
    if len(layer.directions) == 2:
        # In reverse, the state is zeroed after a reset's step, unless no kept step is left: then it is the final state.
        restarts[1, :, :-1] = starts[:, 1:] & (is_kept.cumsum(1)[:, :-1] > 0)
    return restarts.unsqueeze(3)


def _scan(layer: Layer, weights: list[Any], activations: Tensor | None, meta: scan_steps.Meta) -> ScanArgs:
    gate = None if layer.gate is None else sequences(addressable(layer.gate.unsqueeze(2)))
    state = scratch(layer.input, len(weights), meta)
    restarts = optional_sequences(_restarts(layer))
    return ScanArgs(directions(weights), gate, dense(layer.mask), optional_sequences(activations), state, restarts)


def _state(hidden: Tensor | None, cell: Tensor | None) -> State:
    return State(*(None if x is None else sequences(x.unsqueeze(2)) for x in (hidden, cell)))


def _addressable(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if x is None else addressable(x) for x in tensors]


def _by_direction(states: Tensor | None, size: int) -> Tensor | None:
    """View [B,T,NH] as [N,B,T,H]."""
    return None if states is None else states.unflatten(2, (-1, size)).permute(2, 0, 1, 3)


def forward(layer: Layer, results: Results, activations: Tensor | None) -> None:
    input, runs, tiles = addressable(layer.input), len(layer.directions), _tiles(layer, backward=False)
    (batch, length, width), (rows, size) = input.shape, layer.directions[0].weight_hh.shape
    weights_ih, weights_hh, biases_ih, biases_hh = map(list, zip(*layer.directions, strict=True))
    meta = loop_meta(layer.cell, size, input.dtype, tiles)
    weights_ih = linear.weights_for_forward(with_common_dtype(weights_ih), input.dtype)
    if meta.transposed:
        weights_hh = transposed(weights_hh, input.dtype, meta.blocks)
    loop, projected = _scan(layer, weights_hh, activations, meta), input.new_empty((runs, batch, length, rows))
    if meta.transposed and arithmetic(input.dtype) == "half":
        loop = loop._replace(rounded=sequences(input.new_empty((runs, batch, 2, size))))

    if tiles.rows == 1 and width <= LARGEST_FUSED_INPUT:
        projection, projection_config = linear.projection(
            input, weights_ih, biases_ih, "fused projection", tiles.columns
        )
        config = _config(meta, tiles, projection_config)
    else:
        linear.project(input, weights_ih, biases_ih, loop.mask, projected)
        projection, config = None, _config(meta, tiles)
    io = ForwardArgs(
        projected=sequences(projected),
        bias=directions(biases_hh),
        initial=_state(*_addressable(layer.h0, layer.c0)),
        final=_state(results.h_n, results.c_n),
        states=optional_sequences(_by_direction(results.states, size)),
    )
    launch(scan.scan_forward, runs * cdiv(batch, tiles.rows), input.device, config, loop, io, projection, batch, length)


def backward(layer: Layer, activations: Tensor, result_grads: Results, grads: Layer) -> None:
    (runs, batch, length, _), size = activations.shape, layer.directions[0].weight_hh.shape[1]
    tiles = _tiles(layer, backward=True)
    meta = loop_meta(layer.cell, size, activations.dtype, tiles)
    weights_hh = [x.weight_hh.to(activations.dtype) if meta.streamed else x.weight_hh for x in layer.directions]
    loop, projection_grads = _scan(layer, weights_hh, activations, meta), allocate_projection_grads(activations, meta)
    states_grad, *final_grads = _addressable(
        _by_direction(result_grads.states, size), result_grads.h_n, result_grads.c_n
    )
    io = BackwardArgs(
        final=_state(*final_grads),
        states=optional_sequences(states_grad),
        projections=sequences(projection_grads),
        gate=None if grads.gate is None else sequences(grads.gate.unsqueeze(2)),
        initial=_state(grads.h0, grads.c0),
    )
    config = _config(meta, tiles)
    launch(scan.scan_backward, runs * cdiv(batch, tiles.rows), activations.device, config, loop, io, batch, length)

    if grads.input is not None:
        weights_ih = [x.weight_ih for x in layer.directions]
        linear.input_gradient(projection_grads[..., : meta.blocks * size], weights_ih, loop.mask, grads.input)
    inputs = addressable(layer.input), activations[..., :size]
    add_up(cell_weight_grads(grads.directions, projection_grads, *inputs, loop.mask, layer.cell))
