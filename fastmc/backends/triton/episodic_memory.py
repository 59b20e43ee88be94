"""Launches of `episodic_memory`: one kernel for all the passes, between the linear layers that span the batch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastmc._kernels import story
from fastmc._kernels import weight_gradient as outer
from fastmc._kernels.cells import State
from fastmc._kernels.episodic_memory import memory_backward, memory_forward
from fastmc._kernels.gate_scores_backward import gate_weight_gradient
from fastmc._kernels.scan_steps import Backward, Forward, Scan
from fastmc._kernels.sequences import Sequences
from fastmc.backends.calls import EpisodicMemory
from fastmc.backends.triton import launch as card
from fastmc.backends.triton import linear, scan
from fastmc.backends.triton.launch import ALL_REGISTERS, Config, arithmetic, cdiv, dense, floats, launch, precision
from fastmc.backends.triton.scan_tiles import product_tiles, story_tiles
from fastmc.backends.triton.sequences import directions, optional_sequences, padded_rows, readable, sequences
from fastmc.backends.triton.sums import Parts, add_up
from fastmc.reference.gate_scores import PADDING_SCORE

NEEDS_OUTPUTS = False


class _Variant(NamedTuple):
    cell: str
    wide_features: int
    vector_slots: int
    scalar_slots: int
    update_blocks: int  # of the update's gradients


_VARIANTS = {
    "dmn": _Variant(cell="gru", wide_features=7, vector_slots=10, scalar_slots=4, update_blocks=4),
    "dmn+": _Variant(cell="agru", wide_features=4, vector_slots=3, scalar_slots=2, update_blocks=1),
}


def _slots(x: Tensor, first: int, size: int, count: int = 1) -> Tensor:
    return x[..., int(first) * size : (int(first) + count) * size]


def _allocate_passes(call: EpisodicMemory) -> list[Tensor]:
    (batch, length, size), variant = call.facts.shape, _VARIANTS[call.variant]
    vectors = padded_rows(call.facts, call.passes + 1, batch, 1, variant.vector_slots * size, dtype=torch.float32)
    return [vectors, floats(call.facts, call.passes, batch, length, variant.scalar_slots)]


def allocate_saved(call: EpisodicMemory) -> list[Tensor]:
    record = scan.allocate_record(call.facts, _VARIANTS[call.variant].cell, call.facts.shape[2], call.passes)
    return [*_allocate_passes(call), call.facts.new_empty((call.passes, *call.facts.shape)), record]


def _config(call: EpisodicMemory, gate_weight: Tensor, backward: bool) -> Config:
    size, dtype, cell = call.facts.shape[2], call.facts.dtype, _VARIANTS[call.variant].cell
    loop = story_tiles(cell, size, card.shared_memory(call.facts.device), backward)
    use, one_feature = "gate scores backward" if backward else "gate scores", gate_weight[:, :size]
    tiles = product_tiles(use, arithmetic(dtype), None, size, size, [size])
    scores = linear.plan_for(one_feature.T if backward else one_feature, tiles, dtype)
    plan = story.Plan(size, call.variant == "dmn", scan.loop_plan(cell, size, dtype, loop), scores)
    return Config(plan, loop.warps, tiles.stages, ALL_REGISTERS)


def _layers(call: EpisodicMemory, gate_weight: Tensor) -> story.Layers:
    others = (dense(getattr(call, name)) for name in story.Layers._fields[1:])
    return story.Layers(gate_weight, *others)


def _passes(vectors: Tensor, scalars: Tensor, hidden: Tensor | None) -> story.Passes:
    return story.Passes(sequences(vectors), sequences(scalars), optional_sequences(hidden))


def _scan(call: EpisodicMemory, scalars: Tensor, record: Tensor | None, plan: story.Plan) -> Scan:
    gates, state = sequences(_slots(scalars, story.GATE, 1)), scan.scratch(call.facts, 1, plan.loop)
    return Scan(directions([call.weight_hh]), gates, dense(call.mask), optional_sequences(record), state, None)


def _memories_by_pass(memories: Tensor) -> Sequences:
    return sequences(memories.transpose(0, 1).unsqueeze(2))


def _logits_by_pass(logits: Tensor) -> Sequences:
    return sequences(logits.transpose(0, 1).unsqueeze(3))


def forward(call: EpisodicMemory, outputs: Sequence[Tensor], saved: Sequence[Tensor]) -> None:
    facts, (batch, length, size) = readable(call.facts), call.facts.shape
    vectors, scalars = saved[:2] or _allocate_passes(call)
    hidden, record = saved[2:] or (None, None)
    weight_ih, gate_weight = linear.for_forward([call.weight_ih, call.gate_weight], facts.dtype)
    config = _config(call, gate_weight, backward=False)
    loop, projected = _scan(call, scalars, record, config.plan), facts.new_empty((1, batch, length, len(weight_ih)))
    linear.project(facts, [weight_ih], [call.bias_ih], loop.mask, projected)

    episode = Forward(
        projected=sequences(projected),
        bias=directions([call.bias_hh]),
        first=State(None, None),
        last=State(sequences(_slots(vectors, story.EPISODE, size)), None),
        states=None,
    )
    inputs = sequences(facts), sequences(readable(call.question).unsqueeze(1)), _layers(call, gate_weight)
    results = _memories_by_pass(outputs[0]), _logits_by_pass(outputs[1])
    args = *inputs, _passes(vectors, scalars, hidden), loop, episode, *results, PADDING_SCORE, call.passes, length
    launch(memory_forward, batch, facts.device, config, *args)


def _gate_weight_parts(
    hidden_grad: Tensor, facts: Tensor, vectors: Tensor, mask: Tensor | None, features: int
) -> Tensor:
    """Partial sums [parts,H,features * H]."""
    (passes, batch, length, size), kind = hidden_grad.shape, arithmetic(facts.dtype)
    tiles = product_tiles("gate weight gradient", kind, size, size, None, [size])
    programs_in_part = features * cdiv(size, tiles.rows) * cdiv(size, tiles.columns)
    parts = linear.count_parts(batch * length, tiles, programs_in_part)
    partial, width = floats(facts, parts, size, features * size), features * size
    plan = outer.Plan(size, size, width, stride=width, precision=precision(kind), **linear.tile_fields(tiles))
    args = sequences(hidden_grad), sequences(facts), sequences(vectors), mask, partial, parts, passes, batch, length
    config = Config(plan, tiles.warps, tiles.stages, ALL_REGISTERS)
    launch(gate_weight_gradient, parts * programs_in_part, facts.device, config, *args)
    return partial


def _update_parts(call: EpisodicMemory, vectors: Tensor, vector_grads: Tensor, grads: EpisodicMemory) -> list[Parts]:
    size = call.facts.shape[2]
    projection_grads = _slots(vector_grads, story.UPDATE, size, _VARIANTS[call.variant].update_blocks)
    if call.variant == "dmn":
        cell = scan.Weights(grads.update_weight_ih, grads.update_weight_hh, grads.update_bias_ih, grads.update_bias_hh)
        episodes, memories = (_one_run(_slots(vectors, slot, size)) for slot in (story.EPISODE, story.MEMORY))
        return scan.cell_weight_grads([cell], _one_run(projection_grads), episodes, memories, mask=None, cell="gru")
    if grads.update_weight_ih is None and grads.update_bias_ih is None:
        return []
    partial = linear.weight_gradient(projection_grads, _slots(vectors, story.MEMORY, size, 3), None).flatten(1, 2)
    return [(grads.update_weight_ih, partial[..., :-1]), (grads.update_bias_ih, partial[..., -1])]


def _one_run(x: Tensor) -> Tensor:
    """[P,B,T,*] as [1,PB,T,*], for a weight that all passes share."""
    return x.flatten(0, 1).unsqueeze(0)


def _bilinear_parts(vectors: Tensor, vector_grads: Tensor, size: int) -> Tensor:
    """A story's two keys are two steps of a linear layer, which takes first the memory and then the question."""
    key_grads = _slots(vector_grads, story.MEMORY_KEY, size, 2).squeeze(2).unflatten(2, (2, size))
    probes = _slots(vectors, story.MEMORY, size, 3).squeeze(2).unflatten(2, (3, size))[:, :, ::2]
    return linear.weight_gradient(_one_run(key_grads), _one_run(probes), None, bias=False)[:, 0]


def backward(
    call: EpisodicMemory, saved: Sequence[Tensor], output_grads: Sequence[Tensor | None], grads: EpisodicMemory
) -> None:
    facts, (batch, length, size), variant = readable(call.facts), call.facts.shape, _VARIANTS[call.variant]
    (vectors, scalars, hidden, record), [gate_weight] = saved, linear.in_place([call.gate_weight])
    config = _config(call, gate_weight, backward=True)
    loop = _scan(call, scalars, record, config.plan)
    carried, gate_grads = padded_rows(vectors, batch, 1, 3 * size), floats(facts, call.passes, batch, length, 1)
    vector_grads = padded_rows(vectors, call.passes, batch, 1, (int(story.UPDATE) + variant.update_blocks) * size)
    hidden_grad, facts_grad = torch.empty_like(hidden), floats(facts, batch, length, size)
    projection_grads = scan.allocate_projection_grads(record, config.plan.loop)
    episode_grads = Backward(
        last=State(sequences(_slots(carried, story.EPISODE, size)), None),
        states=None,
        projections=sequences(projection_grads),
        gate=sequences(gate_grads),
        first=State(None, None),
    )
    memories_grad, logits_grad = output_grads
    args = (
        sequences(facts),
        _layers(call, gate_weight),
        _passes(vectors, scalars, hidden),
        loop,
        episode_grads,
        None if memories_grad is None else _memories_by_pass(readable(memories_grad)),
        None if logits_grad is None else _logits_by_pass(readable(logits_grad.unsqueeze(3)).squeeze(3)),
        story.Gradients(*map(sequences, (carried, vector_grads, gate_grads, hidden_grad, facts_grad))),
        None if grads.question is None else sequences(grads.question.unsqueeze(1)),
    )
    launch(memory_backward, batch, facts.device, config, *args, call.passes, length)

    if grads.facts is not None:
        from_input = projection_grads[..., : len(call.weight_ih)]
        linear.input_gradient(from_input, [call.weight_ih], loop.mask, grads.facts, other_paths=facts_grad)
    episode = scan.Weights(grads.weight_ih, grads.weight_hh, grads.bias_ih, grads.bias_hh)
    sums = scan.cell_weight_grads([episode], projection_grads, facts, record[..., :size], loop.mask, variant.cell)
    sums += _update_parts(call, vectors[:-1], vector_grads, grads)
    of_stories = vector_grads.flatten(0, 2)
    sums += [
        (grads.gate_bias, _slots(of_stories, story.GATE_BIAS, size)),
        (grads.out_weight, _slots(of_stories, story.OUT_WEIGHT, size).unsqueeze(1)),
        (grads.out_bias, _slots(of_stories, story.OUT_BIAS, size)[:, :1]),
    ]
    if grads.gate_weight is not None:
        wide = _gate_weight_parts(hidden_grad, facts, vectors, loop.mask, variant.wide_features)
        sums.append((grads.gate_weight[:, : wide.shape[2]], wide))
        if call.variant == "dmn":
            matches = _slots(of_stories, story.MATCH_WEIGHTS, size, 2).unflatten(1, (2, size))
            sums.append((grads.gate_weight[:, -2:].T, matches))
    if grads.bilinear is not None:
        sums.append((grads.bilinear, _bilinear_parts(vectors[:-1], vector_grads, size)))
    add_up(sums)
