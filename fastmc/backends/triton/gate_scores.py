"""Launches of `gate_scores`."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastmc._kernels.gate_scores import (
    Layers,
    Plan,
    Saved,
    Story,
    output_layer_backward,
    score_facts,
    story_backward,
    weight_backward,
)
from fastmc.backends.calls import GateScores
from fastmc.backends.triton.launch import (
    ALL_REGISTERS,
    Config,
    arithmetic,
    cdiv,
    deliver,
    dense,
    floats,
    grad_buffer,
    input_view,
    launch,
    precision,
    sum_into,
    tile_for,
    view,
)
from fastmc.reference.gate_scores import PADDING_SCORE

NEEDS_OUTPUTS = False
_WEIGHT_PROGRAMS = 512  # each has its own partial sums


class _Configs(NamedTuple):
    forward: Config
    output_layer: Config
    story: Config
    weight: Config


@functools.cache
def _configs(size: int, units: int, kind: str, features: int) -> _Configs:
    def tiles(rows: int, columns: int, unit_tile: int, registers: int | None = None) -> Config:
        sizes = rows, tile_for(size, columns), tile_for(units, unit_tile)
        return Config(Plan(size, units, precision(kind), features, *sizes), registers=registers)

    if kind == "half":
        return _Configs(
            tiles(32, 32, 128), tiles(16, 16, 64), tiles(16, 32, 32, ALL_REGISTERS), tiles(32, 32, 32, ALL_REGISTERS)
        )
    return _Configs(tiles(16, 16, 32, 168), tiles(16, 16, 64), tiles(16, 32, 16), tiles(16, 32, 32))


def _prepare(call: GateScores, transpose: bool) -> tuple[_Configs, Story, Layers]:
    dtype, size, units = call.facts.dtype, call.facts.shape[2], call.weight_pairs.shape[0]
    vectors = [input_view(x, size) for x in (call.facts, call.question, call.memory)]
    keys = None if call.match_keys is None else input_view(call.match_keys, size)
    story = Story(vectors[0], vectors[1], vectors[2], keys, input_view(call.offset, units))
    blocks = [call.weight_pairs] if call.weight_facts is None else [call.weight_pairs, call.weight_facts]
    weight = torch.cat([block.T for block in blocks]) if transpose else torch.cat(blocks, 1)
    weight_match = None if call.weight_match is None else call.weight_match.T
    layers = Layers(dense(weight.to(dtype)), dense(weight_match), dense(call.weight_out), dense(call.bias_out))
    return _configs(size, units, arithmetic(dtype), 3 + len(blocks)), story, layers


def allocate_saved(call: GateScores) -> list[Tensor]:
    batch, length, _ = call.facts.shape
    matches = [] if call.match_keys is None else [floats(call.facts, batch, length) for _ in range(2)]
    return [call.facts.new_empty((batch, length, call.weight_pairs.shape[0])), *matches]


def _saved(tensors: Sequence[Tensor]) -> Saved:
    return Saved(view(tensors[0]) if tensors else None, *(tensors[1:] or (None, None)))


def forward(call: GateScores, outputs: Sequence[Tensor], saved: Sequence[Tensor]) -> None:
    [scores], (configs, story, layers) = outputs, _prepare(call, transpose=True)
    batch, length = scores.shape
    args = story, layers, dense(call.mask), _saved(saved), scores, PADDING_SCORE, length
    launch(score_facts, batch * cdiv(length, configs.forward.plan.rows), scores.device, configs.forward, *args)


def backward(
    call: GateScores, saved: Sequence[Tensor], output_grads: Sequence[Tensor | None], grads: GateScores
) -> None:
    facts, device, mask = call.facts, call.facts.device, dense(call.mask)
    (batch, length, size), units = facts.shape, call.weight_pairs.shape[0]
    configs, story, layers = _prepare(call, transpose=False)
    upstream = facts.new_zeros((batch, length)) if output_grads[0] is None else dense(output_grads[0])
    wanted = grads.facts, grads.question, grads.memory, grads.match_keys, grads.offset
    inputs = facts, call.question, call.memory, call.match_keys, call.offset
    buffers = [None if x is None else grad_buffer(grad, x) for grad, x in zip(wanted, inputs, strict=True)]
    targets = Story._make(None if buffer is None else view(buffer) for buffer in buffers)

    total_grad, partial = view(facts.new_empty((batch, length, units))), floats(facts, batch, 4, units)
    args = layers, mask, _saved(saved), upstream, total_grad, targets.offset, view(partial), length
    programs = batch * cdiv(units, configs.output_layer.plan.unit_tile)
    launch(output_layer_backward, programs, device, configs.output_layer, *args)
    sums = partial.sum(0)
    for grad, found in ((grads.weight_out, sums[0]), (grads.bias_out, sums[1, :1]), (grads.weight_match, sums[2:].T)):
        if grad is not None:
            grad.copy_(found)

    programs = batch * cdiv(size, configs.story.plan.columns)
    launch(story_backward, programs, device, configs.story, story, layers, mask, total_grad, targets, length)
    for grad, buffer in zip(wanted, buffers, strict=True):
        if buffer is not None:
            deliver(grad, buffer)

    if grads.weight_pairs is not None or grads.weight_facts is not None:
        plan = configs.weight.plan
        tiles = cdiv(size, plan.columns) * cdiv(units, plan.unit_tile)
        group = max(1, cdiv(batch, cdiv(_WEIGHT_PROGRAMS, tiles)))
        partial = floats(facts, cdiv(batch, group), units, plan.features * size)
        rest = total_grad, view(partial), batch, length, group
        launch(weight_backward, len(partial) * tiles, device, configs.weight, story, mask, *rest)
        sum_into(grads.weight_pairs, partial[..., : 4 * size], 0)
        sum_into(grads.weight_facts, partial[..., 4 * size :], 0)
