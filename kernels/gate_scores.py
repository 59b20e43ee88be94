"""The episodic memory's score of each fact c, against the question q and the memory m.

    hidden = tanh(offset + [c*q, c*m, |c-q|, |c-m|, c] @ weight.T + [c.key0, c.key1] @ weight_match.T)
    score = hidden . weight_out + bias_out

Only the "full" form has the block for c and the two matches. Features exist only as tiles in registers, and
tiles that are all padding are skipped.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastmc._kernels.tiles import (
    Rows,
    View,
    any_kept,
    load,
    load_at,
    load_entries,
    load_vector,
    product,
    row_start,
    select,
    split_index,
    store,
    store_entries,
    tanh,
    zeros,
)


class Plan(NamedTuple):
    """What a gate score kernel is compiled for."""

    size: int  # H
    units: int  # G, the hidden layer's size
    precision: str
    features: int  # F: blocks of H columns in the weight; 5 for the full form, else 4
    rows: int  # facts in a tile
    columns: int  # columns of a fact in a tile
    unit_tile: int


class Story(NamedTuple):
    """The inputs that belong to a sample, or their gradients."""

    facts: View  # [B,T,H]
    question: View  # [B,H]
    memory: View  # [B,H]
    keys: View | None  # [B,2,H]
    offset: View  # [B,G]


class Layers(NamedTuple):
    weight: Any  # in the facts' dtype: [FH,G] for forward and [G,FH] for backward, as their products read it
    weight_match: Any  # [2,G]
    weight_out: Any  # [G]
    bias_out: Any  # [1]


class Saved(NamedTuple):
    """Written for the kept facts alone."""

    hidden: View | None  # [B,T,G]
    question_match: Any  # float32 [B,T]
    memory_match: Any


@triton.jit
def _vector(view: View, sample: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, row: tl.constexpr = 0) -> tl.tensor:
    return load_vector(row_start(view, sample, row, WIDTH), columns, WIDTH)


@triton.jit
def _store_sums(
    view: View, sample: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, terms: tl.tensor, row: tl.constexpr = 0
) -> None:
    tl.store(row_start(view, sample, row, WIDTH) + columns, tl.sum(terms, 0), columns < WIDTH)


@triton.jit
def _features(story: Story, rows: Rows, columns: tl.tensor, PLAN: tl.constexpr) -> tuple[tl.tensor, ...]:
    facts = load(story.facts, rows, columns, PLAN.size)
    question = _vector(story.question, rows.sample, columns, PLAN.size)
    memory = _vector(story.memory, rows.sample, columns, PLAN.size)
    return facts * question, facts * memory, tl.abs(facts - question), tl.abs(facts - memory), facts


@triton.jit
def _weight_tile(
    layers: Layers, feature: tl.constexpr, units: tl.tensor, columns: tl.tensor, PLAN: tl.constexpr
) -> tl.tensor:
    starts = layers.weight + (units * PLAN.features + feature) * PLAN.size
    return load_at(starts, units < PLAN.units, columns, PLAN.size)


@triton.jit
def _matches(story: Story, rows: Rows, PLAN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    with_question = zeros(PLAN.rows, PLAN.columns)
    with_memory = with_question
    for first in range(0, PLAN.size, PLAN.columns):
        columns = first + tl.arange(0, PLAN.columns)
        facts = load(story.facts, rows, columns, PLAN.size)
        with_question += facts * _vector(story.keys, rows.sample, columns, PLAN.size, 0)
        with_memory += facts * _vector(story.keys, rows.sample, columns, PLAN.size, 1)
    return tl.sum(with_question, 1), tl.sum(with_memory, 1)


@triton.jit(do_not_specialize=["length"])
def score_facts(
    story: Story,
    layers: Layers,
    mask: tl.tensor,
    saved: Saved,
    scores: tl.tensor,
    padding_score: float,
    length: int,
    PLAN: tl.constexpr,
) -> None:
    """One program for each tile of facts."""
    sample, tile = split_index(tl.program_id(0), tl.cdiv(length, PLAN.rows))
    rows = select(mask, sample, tile * PLAN.rows, length, PLAN.rows)
    result = zeros(PLAN.rows)
    if any_kept(rows):
        if PLAN.features == 5:
            question_match, memory_match = _matches(story, rows, PLAN)
            if saved.hidden is not None:
                store_entries(saved.question_match, rows, question_match)
                store_entries(saved.memory_match, rows, memory_match)
        for first_unit in range(0, PLAN.units, PLAN.unit_tile):
            units = first_unit + tl.arange(0, PLAN.unit_tile)
            total = zeros(PLAN.rows, PLAN.unit_tile)
            for first in range(0, PLAN.size, PLAN.columns):
                columns = first + tl.arange(0, PLAN.columns)
                features = _features(story, rows, columns, PLAN)
                for index in tl.static_range(tl.constexpr(PLAN.features)):
                    starts = layers.weight + (index * PLAN.size + columns) * PLAN.units
                    total = product(
                        features[index], load_at(starts, columns < PLAN.size, units, PLAN.units), total, PLAN
                    )
            total += _vector(story.offset, rows.sample, units, PLAN.units)
            if PLAN.features == 5:
                total += question_match[:, None] * load_vector(layers.weight_match, units, PLAN.units)
                total += memory_match[:, None] * load_vector(layers.weight_match + PLAN.units, units, PLAN.units)
            hidden = tanh(total)
            if saved.hidden is not None:
                store(saved.hidden, rows, units, PLAN.units, hidden)
            result += tl.sum(hidden * load_vector(layers.weight_out, units, PLAN.units), 1)
    store_entries(scores, rows, tl.where(rows.kept, result + tl.load(layers.bias_out), padding_score))


@triton.jit(do_not_specialize=["length"])
def output_layer_backward(
    layers: Layers,
    mask: tl.tensor,
    saved: Saved,
    scores_grad: tl.tensor,
    total_grad: View,
    offset_grad: View,
    partial: View,
    length: int,
    PLAN: tl.constexpr,
) -> None:
    """Fill `total_grad` [B,T,G], from before the tanh. One program for each sample and tile of units.

    `partial` [B,4,G] gets each sample's gradients of weight_out, of bias_out (G times over) and of weight_match.
    """
    sample, tile = split_index(tl.program_id(0), tl.cdiv(PLAN.units, PLAN.unit_tile))
    units = tile * PLAN.unit_tile + tl.arange(0, PLAN.unit_tile)
    on_offset = zeros(PLAN.rows, PLAN.unit_tile)
    on_weight, on_bias, on_question_match, on_memory_match = on_offset, on_offset, on_offset, on_offset
    for start in range(0, length, PLAN.rows):
        rows = select(mask, sample, start, length, PLAN.rows)
        score_grad = load_entries(scores_grad, rows).to(tl.float32)[:, None]
        hidden = load(saved.hidden, rows, units, PLAN.units).to(tl.float32)
        grad = score_grad * load_vector(layers.weight_out, units, PLAN.units) * (1 - hidden * hidden)
        store(total_grad, rows, units, PLAN.units, grad)
        on_offset += grad
        on_weight += score_grad * hidden
        on_bias += score_grad
        if PLAN.features == 5:
            on_question_match += grad * load_entries(saved.question_match, rows)[:, None]
            on_memory_match += grad * load_entries(saved.memory_match, rows)[:, None]
    _store_sums(offset_grad, sample, units, PLAN.units, on_offset)
    _store_sums(partial, sample, units, PLAN.units, on_weight, 0)
    _store_sums(partial, sample, units, PLAN.units, on_bias, 1)
    _store_sums(partial, sample, units, PLAN.units, on_question_match, 2)
    _store_sums(partial, sample, units, PLAN.units, on_memory_match, 3)


@triton.jit
def _along(distance_grad: tl.tensor, difference: tl.tensor) -> tl.tensor:
    """The gradient of a difference from that of its absolute value; 0 at 0."""
    return tl.where(difference > 0, distance_grad, tl.where(difference < 0, -distance_grad, 0.0))


@triton.jit(do_not_specialize=["length"])
def story_backward(
    story: Story, layers: Layers, mask: tl.tensor, total_grad: View, grads: Story, length: int, PLAN: tl.constexpr
) -> None:
    """The gradients of the facts, question, memory and keys. One program for each sample and tile of columns."""
    SIZE: tl.constexpr = PLAN.size
    sample, tile = split_index(tl.program_id(0), tl.cdiv(SIZE, PLAN.columns))
    columns = tile * PLAN.columns + tl.arange(0, PLAN.columns)
    question, memory = _vector(story.question, sample, columns, SIZE), _vector(story.memory, sample, columns, SIZE)
    nothing = zeros(PLAN.rows, PLAN.columns)
    on_question, on_memory, on_question_key, on_memory_key = nothing, nothing, nothing, nothing
    for start in range(0, length, PLAN.rows):
        rows = select(mask, sample, start, length, PLAN.rows)
        facts_grad = nothing
        if any_kept(rows):
            times_question, times_memory, from_question, from_memory = nothing, nothing, nothing, nothing
            question_terms = zeros(PLAN.rows, PLAN.unit_tile)
            memory_terms = question_terms
            for first in range(0, PLAN.units, PLAN.unit_tile):
                units = first + tl.arange(0, PLAN.unit_tile)
                grad = load(total_grad, rows, units, PLAN.units)
                times_question = product(grad, _weight_tile(layers, 0, units, columns, PLAN), times_question, PLAN)
                times_memory = product(grad, _weight_tile(layers, 1, units, columns, PLAN), times_memory, PLAN)
                from_question = product(grad, _weight_tile(layers, 2, units, columns, PLAN), from_question, PLAN)
                from_memory = product(grad, _weight_tile(layers, 3, units, columns, PLAN), from_memory, PLAN)
                if PLAN.features == 5:
                    facts_grad = product(grad, _weight_tile(layers, 4, units, columns, PLAN), facts_grad, PLAN)
                    question_terms += grad * load_vector(layers.weight_match, units, PLAN.units)
                    memory_terms += grad * load_vector(layers.weight_match + PLAN.units, units, PLAN.units)
            facts = load(story.facts, rows, columns, SIZE)
            from_question, from_memory = _along(from_question, facts - question), _along(from_memory, facts - memory)
            facts_grad += times_question * question + times_memory * memory + from_question + from_memory
            on_question += times_question * facts - from_question
            on_memory += times_memory * facts - from_memory
            if PLAN.features == 5:
                question_match, memory_match = tl.sum(question_terms, 1)[:, None], tl.sum(memory_terms, 1)[:, None]
                facts_grad += question_match * _vector(story.keys, sample, columns, SIZE, 0)
                facts_grad += memory_match * _vector(story.keys, sample, columns, SIZE, 1)
                on_question_key += question_match * facts
                on_memory_key += memory_match * facts
        store(grads.facts, rows, columns, SIZE, tl.where(rows.kept[:, None], facts_grad, 0.0))
    _store_sums(grads.question, sample, columns, SIZE, on_question)
    _store_sums(grads.memory, sample, columns, SIZE, on_memory)
    if PLAN.features == 5:
        _store_sums(grads.keys, sample, columns, SIZE, on_question_key, 0)
        _store_sums(grads.keys, sample, columns, SIZE, on_memory_key, 1)


@triton.jit(do_not_specialize=["batch", "length", "group"])
def weight_backward(
    story: Story,
    mask: tl.tensor,
    total_grad: View,
    partial: View,
    batch: int,
    length: int,
    group: int,
    PLAN: tl.constexpr,
) -> None:
    """Fill `partial` [groups, G, FH]. One program for each `group` samples, tile of units and tile of columns."""
    rest, tile = split_index(tl.program_id(0), tl.cdiv(PLAN.size, PLAN.columns))
    part, unit_tile = split_index(rest, tl.cdiv(PLAN.units, PLAN.unit_tile))
    columns = tile * PLAN.columns + tl.arange(0, PLAN.columns)
    units = select(None, part, unit_tile * PLAN.unit_tile, PLAN.units, PLAN.unit_tile)
    nothing = zeros(PLAN.unit_tile, PLAN.columns)
    sums = (nothing, nothing, nothing, nothing, nothing)
    tiles = tl.cdiv(length, PLAN.rows)
    for visit in range(0, tl.minimum(group, batch - part * group) * tiles):
        rows = select(mask, part * group + visit // tiles, visit % tiles * PLAN.rows, length, PLAN.rows)
        if any_kept(rows):
            grad = tl.trans(load(total_grad, rows, units.positions, PLAN.units))
            features = _features(story, rows, columns, PLAN)
            sums = (
                product(grad, features[0].to(grad.dtype), sums[0], PLAN),
                product(grad, features[1].to(grad.dtype), sums[1], PLAN),
                product(grad, features[2].to(grad.dtype), sums[2], PLAN),
                product(grad, features[3].to(grad.dtype), sums[3], PLAN),
                product(grad, features[4], sums[4], PLAN) if PLAN.features == 5 else nothing,
            )
    for index in tl.static_range(tl.constexpr(PLAN.features)):
        store(partial, units, columns, PLAN.size, sums[index], index, PLAN.features)
