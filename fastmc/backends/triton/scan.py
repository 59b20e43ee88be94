"""Launches of the time loop, which the gated GRU, the GRU and the LSTM share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastmc._kernels import scan, scan_steps
from fastmc._kernels.cells import State
from fastmc._kernels.scan_steps import Backward, Forward, Scan
from fastmc.backends.triton import launch as card
from fastmc.backends.triton import linear
from fastmc.backends.triton.launch import ALL_REGISTERS, Config, arithmetic, cdiv, dense, floats, launch, precision
from fastmc.backends.triton.scan_tiles import GATES, LARGEST_FUSED_INPUT, LoopTiles, loop_tiles
from fastmc.backends.triton.sequences import (
    directions,
    of_one_type,
    optional_sequences,
    padded_rows,
    readable,
    sequences,
)
from fastmc.backends.triton.sums import Parts, add_up, transposed
from fastmc.reference.masks import kept

_REGISTERS_OF_PROGRAM = 65536


class Weights(NamedTuple):
    """Those of one direction."""

    weight_ih: Any
    weight_hh: Any
    bias_ih: Tensor | None
    bias_hh: Tensor | None


class Layer(NamedTuple):
    """A call with N directions, or its gradients, which are None where they are not wanted."""

    cell: str  # "gru", "agru", "augru" or "lstm"
    input: Tensor  # [B,T,I]
    gate: Tensor | None  # [B,T]
    mask: Tensor | None
    h0: Tensor | None  # [N,B,H]
    c0: Tensor | None
    directions: Sequence[Weights]
    reset: Tensor | None = None  # bool [B,T]


class Results(NamedTuple):
    """A layer's outputs, or their gradients."""

    states: Tensor | None  # [B,T,NH]
    h_n: Tensor | None  # [N,B,H]
    c_n: Tensor | None = None


def loop_plan(cell: str, size: int, dtype: torch.dtype, tiles: LoopTiles) -> scan_steps.Plan:
    gates, streamed = GATES[cell], tiles.held == 0
    linear.check_addressable(gates * size, size)
    return scan_steps.Plan(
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


def allocate_record(input: Tensor, cell: str, size: int, runs: int) -> Tensor:
    return padded_rows(input, runs, input.shape[0], input.shape[1], (GATES[cell] + 2) * size)


def allocate_projection_grads(record: Tensor, plan: scan_steps.Plan) -> Tensor:
    width = (plan.last_block + 1) * plan.size
    return padded_rows(record, *record.shape[:3], width)[..., :width]


def scratch(like: Tensor, runs: int, plan: scan_steps.Plan) -> State:
    """Room for a streamed loop's state. `like` has the batch first."""
    needed = plan.streamed, plan.streamed and plan.cell == "lstm"
    return State(*(sequences(floats(like, runs, len(like), 2, plan.size)) if x else None for x in needed))


def cell_weight_grads(
    grads: Sequence[Weights],
    projection_grads: Tensor,
    input: Tensor,
    hidden: Tensor,
    mask: Tensor | None,
    cell: str,
) -> list[Parts]:
    """The parts of a cell's gradients, from each step's `input` and the `hidden` state before it.

    `grads` has an entry for each run of `projection_grads` [runs,B,T,*], or one that all runs add to.
    """
    size = hidden.shape[-1]
    rows = GATES[cell] * size
    # A GRU's last block has one gradient for the input's projection and then one for the state's.
    of_input_alone = range(0) if cell == "lstm" else range(rows - size, rows)
    layers = [
        ([(x.weight_ih, x.bias_ih) for x in grads], projection_grads[..., :rows], input, range(0)),
        ([(x.weight_hh, x.bias_hh) for x in grads], projection_grads, hidden, of_input_alone),
    ]
    sums: list[Parts] = []
    for targets, output_grad, values, skipped in layers:
        if all(weight is None and bias is None for weight, bias in targets):
            continue
        partial = linear.weight_gradient(output_grad, values, mask, skipped=skipped)
        for run, (weight, bias) in enumerate(targets):
            parts = partial.flatten(0, 1) if len(targets) == 1 else partial[:, run]
            sums += [(weight, parts[..., :-1]), (bias, parts[..., -1])]
    return sums


def _tiles(layer: Layer, backward: bool) -> LoopTiles:
    size, count = layer.directions[0].weight_hh.shape[1], len(layer.input) * len(layer.directions)
    kind, shared_memory = arithmetic(layer.input.dtype), card.shared_memory(layer.input.device)
    return loop_tiles(layer.cell, size, kind, shared_memory, count, backward)


def _config(plan: scan_steps.Plan, tiles: LoopTiles, projection: Config | None = None) -> Config:
    registers = min(ALL_REGISTERS, _REGISTERS_OF_PROGRAM // (32 * tiles.warps))
    if projection is None:
        return Config(scan.Plan(plan, None), tiles.warps, tiles.stages, registers)
    return Config(scan.Plan(plan, projection.plan), tiles.warps, projection.stages, registers)


def _restarts(layer: Layer) -> Tensor | None:
    """int8 [runs,B,T,1]: the steps before which each direction forgets its state."""
    if layer.reset is None:
        return None
    keep = kept(layer.mask, layer.input, "mask")
    starts = layer.reset & keep
    restarts = starts.new_zeros((len(layer.directions), *starts.shape), dtype=torch.int8)
    restarts[0] = starts
    if len(layer.directions) == 2:
        # In reverse a piece ends with its first step. The state is then kept only if no other piece follows.
        restarts[1, :, :-1] = starts[:, 1:] & (keep.cumsum(1)[:, :-1] > 0)
    return restarts.unsqueeze(3)


def _scan(layer: Layer, weights: list[Any], record: Tensor | None, plan: scan_steps.Plan) -> Scan:
    gate = None if layer.gate is None else sequences(readable(layer.gate.unsqueeze(2)))
    state = scratch(layer.input, len(weights), plan)
    restarts = optional_sequences(_restarts(layer))
    return Scan(directions(weights), gate, dense(layer.mask), optional_sequences(record), state, restarts)


def _state(hidden: Tensor | None, cell: Tensor | None) -> State:
    return State(*(None if x is None else sequences(x.unsqueeze(2)) for x in (hidden, cell)))


def _readable(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if x is None else readable(x) for x in tensors]


def _by_direction(states: Tensor | None, size: int) -> Tensor | None:
    return None if states is None else states.unflatten(2, (-1, size)).permute(2, 0, 1, 3)


def forward(layer: Layer, results: Results, record: Tensor | None) -> None:
    input, runs, tiles = readable(layer.input), len(layer.directions), _tiles(layer, backward=False)
    (batch, length, width), (rows, size) = input.shape, layer.directions[0].weight_hh.shape
    weights_ih, weights_hh, biases_ih, biases_hh = map(list, zip(*layer.directions, strict=True))
    plan = loop_plan(layer.cell, size, input.dtype, tiles)
    weights_ih = linear.for_forward(of_one_type(weights_ih), input.dtype)
    if plan.transposed:
        weights_hh = transposed(weights_hh, input.dtype, plan.blocks)
    loop, projected = _scan(layer, weights_hh, record, plan), input.new_empty((runs, batch, length, rows))

    if tiles.rows == 1 and width <= LARGEST_FUSED_INPUT:
        projection, inner = linear.projection(input, weights_ih, biases_ih, "own projection", tiles.columns)
        config = _config(plan, tiles, inner)
    else:
        linear.project(input, weights_ih, biases_ih, loop.mask, projected)
        projection, config = None, _config(plan, tiles)
    io = Forward(
        projected=sequences(projected),
        bias=directions(biases_hh),
        first=_state(*_readable(layer.h0, layer.c0)),
        last=_state(results.h_n, results.c_n),
        states=optional_sequences(_by_direction(results.states, size)),
    )
    launch(scan.scan_forward, runs * cdiv(batch, tiles.rows), input.device, config, loop, io, projection, batch, length)


def backward(layer: Layer, record: Tensor, result_grads: Results, grads: Layer) -> None:
    (runs, batch, length, _), size = record.shape, layer.directions[0].weight_hh.shape[1]
    tiles = _tiles(layer, backward=True)
    plan = loop_plan(layer.cell, size, record.dtype, tiles)
    weights_hh = [x.weight_hh.to(record.dtype) if plan.streamed else x.weight_hh for x in layer.directions]
    loop, projection_grads = _scan(layer, weights_hh, record, plan), allocate_projection_grads(record, plan)
    states_grad, *last_grads = _readable(_by_direction(result_grads.states, size), result_grads.h_n, result_grads.c_n)
    io = Backward(
        last=_state(*last_grads),
        states=optional_sequences(states_grad),
        projections=sequences(projection_grads),
        gate=None if grads.gate is None else sequences(grads.gate.unsqueeze(2)),
        first=_state(grads.h0, grads.c0),
    )
    config = _config(plan, tiles)
    launch(scan.scan_backward, runs * cdiv(batch, tiles.rows), record.device, config, loop, io, batch, length)

    if grads.input is not None:
        weights_ih = [x.weight_ih for x in layer.directions]
        linear.input_gradient(projection_grads[..., : plan.blocks * size], weights_ih, loop.mask, grads.input)
    inputs = readable(layer.input), record[..., :size]
    add_up(cell_weight_grads(grads.directions, projection_grads, *inputs, loop.mask, layer.cell))
