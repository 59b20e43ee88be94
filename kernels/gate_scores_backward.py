"""The gradients of `gate_scores.py`, for one pass over one story. z is the hidden layer before its tanh.

    dscore = dlogit + dgate * gate * (1 - gate)         DMN+: dlogit + gate * (dgate - sum(dgate * gate))
    dz = dscore * out_weight * (1 - hidden^2)
    dfeature = dz @ W, for that feature's columns of W

With p for the question or the memory, each feature sends its gradient on:

    c*p:           dc += dfeature * p               dp += sum(dfeature * c)
    |c-p|:         dc += dfeature * sign(c - p)     dp -= sum(dfeature * sign(c - p))
    c . (B @ p):   dc += dfeature * (B @ p)         dkey = sum(dfeature * c)        dp += B.T @ dkey

Sums are over the story's facts. The story's program takes a tile of columns at a time down all the facts, so that
those sums stay in registers. dW = dz.T @ features is a sum over all stories, and has a kernel of its own.
"""

import triton
import triton.language as tl

from fastmc._kernels.gate_scores import (
    FACT,
    FIRST_DISTANCE,
    FIRST_PRODUCT,
    SCALARS_TILE,
    WIDE_FEATURES,
    feature_tile,
    match_weights,
    probe_slot,
)
from fastmc._kernels.linear import add_product
from fastmc._kernels.scan_steps import Samples
from fastmc._kernels.sequences import (
    Rows,
    Sequences,
    any_wanted,
    column_tile,
    count_flat_tiles,
    flat_rows,
    from_block,
    load,
    load_entries,
    load_float,
    only,
    store,
    without_padding,
)
from fastmc._kernels.state_product import streamed_product_backward
from fastmc._kernels.story import (
    GATE,
    GATE_BIAS,
    MATCH_WEIGHTS,
    MEMORY,
    MEMORY_KEY,
    MEMORY_MATCH,
    OUT_BIAS,
    OUT_WEIGHT,
    QUESTION,
    QUESTION_KEY,
    QUESTION_MATCH,
    Gradients,
    Layers,
    Passes,
    add_to_vector,
    kept_facts,
    load_parameter,
    load_scalars,
    load_vector,
    store_vector,
    vector_row,
)
from fastmc._kernels.tiles import product, split_index, zeros
from fastmc._kernels.weight_gradient import store_part


@triton.jit
def _over_facts(terms: tl.tensor) -> tl.tensor:
    return tl.sum(terms, 0, keep_dims=True)


@triton.jit
def _mean_gate_grad(mask: tl.tensor, passes: Passes, grads: Gradients, story: Samples) -> tl.tensor:
    """The gates' gradients weighted by the gates, for the softmax."""
    terms = zeros(SCALARS_TILE, 1)
    for first in tl.range(0, story.end, SCALARS_TILE, num_stages=1):
        rows = kept_facts(story, mask, first, SCALARS_TILE)
        terms += load_scalars(passes.scalars, rows, GATE) * load_entries(grads.gates, rows)
    return tl.sum(tl.sum(terms, 1), 0)


@triton.jit(noinline=True)
def output_layer_backward(
    mask: tl.tensor,
    layers: Layers,
    passes: Passes,
    logits_grad: Sequences,
    grads: Gradients,
    story: Samples,
    PLAN: tl.constexpr,
) -> None:
    """From the gradients of the gates and the logits to dz, and to the gradients that are plain sums."""
    TILES: tl.constexpr = PLAN.scores
    if not PLAN.original:
        mean_gate_grad = _mean_gate_grad(mask, passes, grads, story)
    for first_unit in tl.range(0, PLAN.size, TILES.columns, num_stages=1):
        units = column_tile(first_unit, TILES.columns)
        out_weight, nothing = load_parameter(layers.out_weight, units, PLAN.size), zeros(TILES.rows, TILES.columns)
        on_bias, on_out_weight, on_out_bias = nothing, nothing, nothing
        on_question_match, on_memory_match = nothing, nothing
        for first_fact in tl.range(0, story.end, TILES.rows, num_stages=1):
            rows = kept_facts(story, mask, first_fact, TILES.rows)
            gate, gate_grad = load_scalars(passes.scalars, rows, GATE), load_entries(grads.gates, rows)
            score_grad = gate * (gate_grad * (1 - gate) if PLAN.original else gate_grad - mean_gate_grad)
            score_grad += load_float(logits_grad, rows, column_tile(0, 1), 1)
            hidden = load_float(passes.hidden, rows, units, PLAN.size)
            grad = score_grad * out_weight * (1 - hidden * hidden)
            store(grads.hidden, rows, units, PLAN.size, grad)
            on_bias += grad
            on_out_weight += score_grad * hidden
            on_out_bias += score_grad
            if PLAN.original:
                on_question_match += grad * load_scalars(passes.scalars, rows, QUESTION_MATCH)
                on_memory_match += grad * load_scalars(passes.scalars, rows, MEMORY_MATCH)
        store_vector(grads.vectors, story, GATE_BIAS, units, PLAN.size, _over_facts(on_bias))
        store_vector(grads.vectors, story, OUT_WEIGHT, units, PLAN.size, _over_facts(on_out_weight))
        store_vector(grads.vectors, story, OUT_BIAS, units, PLAN.size, _over_facts(on_out_bias))
        if PLAN.original:
            store_vector(grads.vectors, story, MATCH_WEIGHTS, units, PLAN.size, _over_facts(on_question_match))
            store_vector(grads.vectors, story, MATCH_WEIGHTS + 1, units, PLAN.size, _over_facts(on_memory_match))
    tl.debug_barrier()


@triton.jit
def _match_grads(layers: Layers, hidden_grad: Sequences, rows: Rows, TILES: tl.constexpr) -> tl.tuple:
    of_question = zeros(TILES.rows, TILES.columns)
    of_memory = of_question
    for first in tl.range(0, TILES.inputs, TILES.columns, num_stages=1):
        units = column_tile(first, TILES.columns)
        grad = load(hidden_grad, rows, units, TILES.inputs)
        on_question, on_memory = match_weights(layers, units, TILES.inputs, TILES.output_stride, TILES.input_stride)
        of_question += grad * on_question
        of_memory += grad * on_memory
    return tl.sum(of_question, 1, keep_dims=True), tl.sum(of_memory, 1, keep_dims=True)


@triton.jit
def _through_feature(feature: tl.tensor, grad: tl.tensor, facts: tl.tensor, probe: tl.tensor) -> tl.tuple:
    """A feature's gradient, as it reaches the facts and the probe. A distance of 0 has none."""
    along = tl.where(facts > probe, grad, tl.where(facts < probe, -grad, 0.0))
    alone, is_product = feature < FIRST_PRODUCT, feature < FIRST_DISTANCE
    to_facts = tl.where(alone, tl.where(feature == FACT, grad, 0.0), tl.where(is_product, grad * probe, along))
    to_probe = tl.where(alone, tl.where(feature == FACT, 0.0, grad), tl.where(is_product, grad * facts, -along))
    return to_facts, to_probe


@triton.jit(noinline=True)
def features_backward(
    facts: Sequences,
    mask: tl.tensor,
    layers: Layers,
    passes: Passes,
    grads: Gradients,
    story: Samples,
    has_later_pass: tl.tensor,
    PLAN: tl.constexpr,
) -> None:
    """From dz to the gradients of the facts, the question, the memory and the keys."""
    TILES: tl.constexpr = PLAN.scores
    FIRST_FEATURE: tl.constexpr = FACT if PLAN.original else FIRST_PRODUCT
    for first_column in tl.range(0, PLAN.size, TILES.columns, num_stages=1):
        columns, nothing = column_tile(first_column, TILES.columns), zeros(TILES.rows, TILES.columns)
        on_question, on_memory = nothing, nothing
        on_question_key, on_memory_key = zeros(1, TILES.columns), zeros(1, TILES.columns)
        for first_fact in tl.range(0, story.end, TILES.rows, num_stages=1):
            rows = kept_facts(story, mask, first_fact, TILES.rows)
            tile = load_float(facts, rows, columns, PLAN.size)
            facts_grad = load(grads.facts, only(rows, rows.wanted & has_later_pass), columns, PLAN.size)
            if PLAN.original:
                question_match, memory_match = _match_grads(layers, grads.hidden, rows, TILES)
                facts_grad += question_match * load_vector(passes.vectors, story, QUESTION_KEY, columns, PLAN.size)
                facts_grad += memory_match * load_vector(passes.vectors, story, MEMORY_KEY, columns, PLAN.size)
                on_question_key += _over_facts(question_match * tile)
                on_memory_key += _over_facts(memory_match * tile)
            for feature in tl.range(FIRST_FEATURE, WIDE_FEATURES, num_stages=1):
                weight, slot = layers.gate_weight + (feature - FIRST_FEATURE) * PLAN.size, probe_slot(feature)
                probe = load_vector(passes.vectors, story, slot, columns, PLAN.size)
                grad = add_product(grads.hidden, rows, weight, columns, nothing, TILES)
                to_facts, to_probe = _through_feature(feature, grad, tile, probe)
                facts_grad += to_facts
                on_question += tl.where(slot == QUESTION, to_probe, 0.0)
                on_memory += tl.where(slot == MEMORY, to_probe, 0.0)
            store(grads.facts, rows, columns, PLAN.size, facts_grad)
        add_to_vector(grads.carried, story, QUESTION, columns, PLAN.size, _over_facts(on_question))
        add_to_vector(grads.carried, story, MEMORY, columns, PLAN.size, _over_facts(on_memory))
        if PLAN.original:
            store_vector(grads.vectors, story, QUESTION_KEY, columns, PLAN.size, on_question_key)
            store_vector(grads.vectors, story, MEMORY_KEY, columns, PLAN.size, on_memory_key)
    tl.debug_barrier()


@triton.jit(noinline=True)
def keys_backward(layers: Layers, grads: Gradients, story: Samples, LOOP: tl.constexpr) -> None:
    for visit in tl.range(0, 2 * tl.cdiv(LOOP.size, LOOP.columns), num_stages=1):
        tile, of_question = split_index(visit, 2)
        key_grad, first = from_block(grads.vectors, MEMORY_KEY + of_question, LOOP.size), tile * LOOP.columns
        grad = streamed_product_backward(key_grad, vector_row(story), layers.bilinear, first, 1, 0, LOOP.size, LOOP)
        slot = tl.where(of_question == 1, QUESTION, MEMORY)
        add_to_vector(grads.carried, story, slot, column_tile(first, LOOP.columns), LOOP.size, grad)
    tl.debug_barrier()


@triton.jit(do_not_specialize=["parts", "runs", "batch", "length"])
def gate_weight_gradient(
    hidden_grad: Sequences,
    facts: Sequences,
    vectors: Sequences,
    mask: tl.tensor,
    partial: tl.tensor,
    parts: int,
    runs: int,
    batch: int,
    length: int,
    PLAN: tl.constexpr,
) -> None:
    """As `weight_gradient`, with the features for its input, and summed over the passes too.

    `partial` is [parts, H, stride], with the wide features side by side. A tile lies within one of them.
    """
    FEATURES: tl.constexpr = PLAN.width // PLAN.inputs
    rest, input_tile = split_index(tl.program_id(0), tl.cdiv(PLAN.inputs, PLAN.columns))
    rest, block = split_index(rest, FEATURES)
    part, unit_tile = split_index(rest, tl.cdiv(PLAN.outputs, PLAN.rows))
    units, columns = column_tile(unit_tile * PLAN.rows, PLAN.rows), column_tile(input_tile * PLAN.columns, PLAN.columns)
    feature = WIDE_FEATURES - FEATURES + block
    probes = from_block(vectors, probe_slot(feature), PLAN.inputs)
    total = zeros(PLAN.rows, PLAN.columns)
    for tile in tl.range(part, count_flat_tiles(batch, length, PLAN.depth), parts, num_stages=1):
        rows = without_padding(flat_rows(0, tile, batch, length, PLAN.depth), mask, length)
        if any_wanted(rows):
            values = load(facts, rows, columns, PLAN.inputs)
            for run in tl.range(0, runs, num_stages=1):
                of_run = Rows(run, rows.sample, rows.step, rows.wanted)
                features = feature_tile(feature, values, load(probes, of_run, columns, PLAN.inputs))
                total = product(tl.trans(load(hidden_grad, of_run, units, PLAN.outputs)), features, total, PLAN)
    store_part(partial + block * PLAN.inputs, part, unit_tile * PLAN.rows, columns, total, PLAN.inputs, PLAN)
