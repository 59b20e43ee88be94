"""The launcher of `episodic_memory`: one kernel for all the passes, with the batch-wide linear layers around it.

`kernels/story.py` describes the intermediate tensors and their slots.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastmc._kernels import story
from fastmc._kernels import weight_gradient as weight_kernels
from fastmc._kernels.cells import State
from fastmc._kernels.episodic_memory import memory_backward, memory_forward
from fastmc._kernels.gate_scores_backward import gate_weight_gradient
from fastmc._kernels.scan_steps import BackwardArgs, ForwardArgs, ScanArgs
from fastmc._kernels.sequences import Sequences
from fastmc.backends.calls import EpisodicMemory
from fastmc.backends.triton import launch as gpu
from fastmc.backends.triton import linear, scan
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
from fastmc.backends.triton.scan_tiles import product_tiles, story_tiles
from fastmc.backends.triton.sequences import addressable, directions, optional_sequences, padded_rows, sequences
from fastmc.backends.triton.sums import Reduction, add_up
from fastmc.cells import CellWeights
from fastmc.reference.episodic_memory import PADDING_SCORE

NEEDS_OUTPUTS = False


class _Variant(NamedTuple):
    cell: str
    vector_features: int  # the gate's features that are H wide
    vector_slots: int  # in `Passes.vectors`
    scalar_slots: int  # in `Passes.scalars`
    update_blocks: int  # slots for the update's projections in `Gradients.vectors`


_VARIANTS = {
    "dmn": _Variant(cell="gru", vector_features=7, vector_slots=10, scalar_slots=4, update_blocks=4),
    "dmn+": _Variant(cell="agru", vector_features=4, vector_slots=3, scalar_slots=2, update_blocks=1),
}


def _slots(x: Tensor, first: int, size: int, count: int = 1) -> Tensor:
    """A view of `count` slots from slot `first` on, where each slot has `size` columns."""
    return x[..., int(first) * size : (int(first) + count) * size]


def _allocate_passes(call: EpisodicMemory) -> list[Tensor]:
    (batch, length, size), variant = call.facts.shape, _VARIANTS[call.variant]
    vectors = padded_rows(call.facts, call.passes + 1, batch, 1, variant.vector_slots * size, dtype=torch.float32)
    return [vectors, empty_float32(call.facts, call.passes, batch, length, variant.scalar_slots)]


def allocate_saved(call: EpisodicMemory) -> list[Tensor]:
    """Allocate the fields of `story.Passes`, and then the GRU's activations."""
    activations = scan.allocate_activations(call.facts, _VARIANTS[call.variant].cell, call.facts.shape[2], call.passes)
    return [*_allocate_passes(call), call.facts.new_empty((call.passes, *call.facts.shape)), activations]


def _config(call: EpisodicMemory, gate_weight: Tensor, backward: bool) -> Config:
    size, dtype, cell = call.facts.shape[2], call.facts.dtype, _VARIANTS[call.variant].cell
    loop = story_tiles(cell, size, gpu.shared_memory(call.facts.device), backward)
    use, one_feature = "gate scores backward" if backward else "gate scores", gate_weight[:, :size]
    tiles = product_tiles(use, arithmetic(dtype), None, size, size, [size])
    scores = linear.meta_for(one_feature.T if backward else one_feature, tiles, dtype)
    meta = story.Meta(size, call.variant == "dmn", scan.loop_meta(cell, size, dtype, loop), scores)
    return Config(meta, loop.warps, tiles.stages, ALL_REGISTERS)


def _layers(call: EpisodicMemory, gate_weight: Tensor) -> story.Layers:
    others = (dense(getattr(call, name)) for name in story.Layers._fields[1:])
    return story.Layers(gate_weight, *others)


def _passes(vectors: Tensor, scalars: Tensor, hidden: Tensor | None) -> story.Passes:
    return story.Passes(sequences(vectors), sequences(scalars), optional_sequences(hidden))


def _scan(call: EpisodicMemory, scalars: Tensor, activations: Tensor | None, meta: story.Meta) -> ScanArgs:
    gates, state = sequences(_slots(scalars, story.GATE, 1)), scan.scratch(call.facts, 1, meta.loop)
    return ScanArgs(directions([call.weight_hh]), gates, dense(call.mask), optional_sequences(activations), state, None)


def _memories_by_pass(memories: Tensor) -> Sequences:
    return sequences(memories.transpose(0, 1).unsqueeze(2))


def _logits_by_pass(logits: Tensor) -> Sequences:
    return sequences(logits.transpose(0, 1).unsqueeze(3))


def forward(call: EpisodicMemory, outputs: Sequence[Tensor], saved: Sequence[Tensor]) -> None:
    facts, (batch, length, size) = addressable(call.facts), call.facts.shape
    vectors, scalars = saved[:2] or _allocate_passes(call)
    hidden, activations = saved[2:] or (None, None)
    weight_ih, gate_weight = linear.weights_for_forward([call.weight_ih, call.gate_weight], facts.dtype)
    config = _config(call, gate_weight, backward=False)
    loop, projected = (
        _scan(call, scalars, activations, config.meta),
        facts.new_empty((1, batch, length, len(weight_ih))),
    )
    linear.project(facts, [weight_ih], [call.bias_ih], loop.mask, projected)

    episode = ForwardArgs(
        projected=sequences(projected),
        bias=directions([call.bias_hh]),
        initial=State(None, None),
        final=State(sequences(_slots(vectors, story.EPISODE, size)), None),
        states=None,
    )
    inputs = sequences(facts), sequences(addressable(call.question).unsqueeze(1)), _layers(call, gate_weight)
    results = _memories_by_pass(outputs[0]), _logits_by_pass(outputs[1])
    probe_terms = empty_float32(facts, batch, 1, 2 * size) if call.variant == "dmn" else None
    terms = story.Terms(sequences(empty_float32(facts, batch, length, size)), optional_sequences(probe_terms))
    args = (
        *inputs,
        _passes(vectors, scalars, hidden),
        terms,
        loop,
        episode,
        *results,
        PADDING_SCORE,
        call.passes,
        length,
    )
    launch(memory_forward, batch, facts.device, config, *args)


def _gate_weight_parts(
    hidden_grad: Tensor, facts: Tensor, vectors: Tensor, mask: Tensor | None, features: int
) -> Tensor:
    """Compute partial sums [parts,H,features * H] of the gate weight's gradient, for the vector features."""
    (passes, batch, length, size), kind = hidden_grad.shape, arithmetic(facts.dtype)
    tiles = product_tiles("gate weight gradient", kind, size, size, None, [size])
    programs_in_part = features * cdiv(size, tiles.rows) * cdiv(size, tiles.columns)
    parts = linear.count_parts(batch * length, tiles, programs_in_part)
    partial, width = empty_float32(facts, parts, size, features * size), features * size
    meta = weight_kernels.Meta(size, size, width, stride=width, precision=precision(kind), **linear.tile_fields(tiles))
    args = sequences(hidden_grad), sequences(facts), sequences(vectors), mask, partial, parts, passes, batch, length
    config = Config(meta, tiles.warps, tiles.stages, ALL_REGISTERS)
    launch(gate_weight_gradient, parts * programs_in_part, facts.device, config, *args)
    return partial


def _update_parts(
    call: EpisodicMemory, vectors: Tensor, vector_grads: Tensor, grads: EpisodicMemory
) -> list[Reduction]:
    """Launch the partial sums of the update's parameter gradients, and return the reductions that complete them."""
    size = call.facts.shape[2]
    projection_grads = _slots(vector_grads, story.UPDATE, size, _VARIANTS[call.variant].update_blocks)
    if call.variant == "dmn":
        cell = CellWeights._make(
            (grads.update_weight_ih, grads.update_weight_hh, grads.update_bias_ih, grads.update_bias_hh)
        )
        episodes, memories = (_one_run(_slots(vectors, slot, size)) for slot in (story.EPISODE, story.MEMORY))
        return scan.cell_weight_grads([cell], _one_run(projection_grads), episodes, memories, mask=None, cell="gru")
    if grads.update_weight_ih is None and grads.update_bias_ih is None:
        return []
    partial = linear.weight_gradient(projection_grads, _slots(vectors, story.MEMORY, size, 3), None).flatten(1, 2)
    return [Reduction(grads.update_weight_ih, partial[..., :-1]), Reduction(grads.update_bias_ih, partial[..., -1])]


def _one_run(x: Tensor) -> Tensor:
    """View [P,B,T,*] as [1,PB,T,*], for a weight that all passes share."""
    return x.flatten(0, 1).unsqueeze(0)


def _bilinear_parts(vectors: Tensor, vector_grads: Tensor, size: int) -> Tensor:
    """Compute partial sums of the bilinear weight's gradient.

    A pass's two keys are treated as two steps of a linear layer, whose inputs are the memory and then the question.
    """
    key_grads = _slots(vector_grads, story.MEMORY_KEY, size, 2).squeeze(2).unflatten(2, (2, size))
    probes = _slots(vectors, story.MEMORY, size, 3).squeeze(2).unflatten(2, (3, size))[:, :, ::2]
    return linear.weight_gradient(_one_run(key_grads), _one_run(probes), None, bias=False)[:, 0]


def backward(
    call: EpisodicMemory, saved: Sequence[Tensor], output_grads: Sequence[Tensor | None], grads: EpisodicMemory
) -> None:
    facts, (batch, length, size), variant = addressable(call.facts), call.facts.shape, _VARIANTS[call.variant]
    (vectors, scalars, hidden, activations), [gate_weight] = saved, linear.dense_weights([call.gate_weight])
    config = _config(call, gate_weight, backward=True)
    loop = _scan(call, scalars, activations, config.meta)
    running, gate_grads = padded_rows(vectors, batch, 1, 3 * size), empty_float32(facts, call.passes, batch, length, 1)
    vector_grads = padded_rows(vectors, call.passes, batch, 1, (int(story.UPDATE) + variant.update_blocks) * size)
    hidden_grad, facts_grad = torch.empty_like(hidden), empty_float32(facts, batch, length, size)
    projection_grads = scan.allocate_projection_grads(activations, config.meta.loop)
    episode_grads = BackwardArgs(
        final=State(sequences(_slots(running, story.EPISODE, size)), None),
        states=None,
        projections=sequences(projection_grads),
        gate=sequences(gate_grads),
        initial=State(None, None),
    )
    memories_grad, logits_grad = output_grads
    args = (
        sequences(facts),
        _layers(call, gate_weight),
        _passes(vectors, scalars, hidden),
        loop,
        episode_grads,
        None if memories_grad is None else _memories_by_pass(addressable(memories_grad)),
        None if logits_grad is None else _logits_by_pass(addressable(logits_grad.unsqueeze(3)).squeeze(3)),
        story.Gradients(*map(sequences, (running, vector_grads, gate_grads, hidden_grad, facts_grad))),
        None if grads.question is None else sequences(grads.question.unsqueeze(1)),
    )
    launch(memory_backward, batch, facts.device, config, *args, call.passes, length)

    if grads.facts is not None:
        from_input = projection_grads[..., : len(call.weight_ih)]
        linear.input_gradient(from_input, [call.weight_ih], loop.mask, grads.facts, other_paths=facts_grad)
    episode = CellWeights(grads.weight_ih, grads.weight_hh, grads.bias_ih, grads.bias_hh)
    reductions = scan.cell_weight_grads(
        [episode], projection_grads, facts, activations[..., :size], loop.mask, variant.cell
    )
    reductions += _update_parts(call, vectors[:-1], vector_grads, grads)
    per_story = vector_grads.flatten(0, 2)
    reductions += [
        Reduction(grads.gate_bias, _slots(per_story, story.GATE_BIAS, size)),
        Reduction(grads.out_weight, _slots(per_story, story.OUT_WEIGHT, size).unsqueeze(1)),
        Reduction(grads.out_bias, _slots(per_story, story.OUT_BIAS, size)[:, :1]),
    ]
    if grads.gate_weight is not None:
        parts = _gate_weight_parts(hidden_grad, facts, vectors, loop.mask, variant.vector_features)
        reductions.append(Reduction(grads.gate_weight[:, : parts.shape[2]], parts))
        if call.variant == "dmn":
            matches = _slots(per_story, story.MATCH_WEIGHTS, size, 2).unflatten(1, (2, size))
            reductions.append(Reduction(grads.gate_weight[:, -2:].T, matches))
    if grads.bilinear is not None:
        reductions.append(Reduction(grads.bilinear, _bilinear_parts(vectors[:-1], vector_grads, size)))
    add_up(reductions)
