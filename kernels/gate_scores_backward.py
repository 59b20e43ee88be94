"""The gradients of `gate_scores.py`, for one pass over one story. z is the hidden layer before its tanh.

    dscore = dlogit + dgate * gate * (1 - gate)         DMN+: dlogit + gate * (dgate - sum(dgate * gate))
    dz = dscore * out_weight * (1 - hidden^2)
    dfeature = dz @ W, for that feature's columns of W

With c for the fact and p for the probe, which is the question or the memory, the features' gradients give:

    c or p:        dc += dfeature                   dp += sum(dfeature)
    c*p:           dc += dfeature * p               dp += sum(dfeature * c)
    |c-p|:         dc += dfeature * sign(c - p)     dp -= sum(dfeature * sign(c - p))
    c . (B @ p):   dc += dfeature * (B @ p)         dkey = sum(dfeature * c)        dp += B.T @ dkey

Sums are over the story's facts. The story's program takes one tile of columns through all the facts before the next,
so that those sums stay in registers. dW = dz.T @ features is a sum over all stories, so it has a kernel of its own.
"""

import triton
import triton.language as tl

from fastmc._kernels.gate_scores import (
    FACT,
    FIRST_DISTANCE,
    FIRST_PRODUCT,
    SCALARS_TILE,
    VECTOR_FEATURES,
    feature_tile,
    match_weights,
    probe_slot,
)
from fastmc._kernels.linear import add_product
from fastmc._kernels.scan_steps import Samples
from fastmc._kernels.sequences import (
    Rows,
    Sequences,
    any_valid,
    column_tile,
    count_flat_tiles,
    flat_rows,
    from_block,
    load,
    load_float,
    load_per_row,
    store,
    with_valid,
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
from fastmc._kernels.tiles import matmul, split_index, zeros
from fastmc._kernels.weight_gradient import store_part


@triton.jit
def _sum_over_facts(terms: tl.tensor) -> tl.tensor:
    return tl.sum(terms, 0, keep_dims=True)


@triton.jit
def _mean_gate_grad(mask: tl.tensor, passes: Passes, grads: Gradients, story: Samples) -> tl.tensor:
    """Compute sum(dgate * gate), which the softmax's gradient subtracts."""
    terms = zeros(SCALARS_TILE, 1)
    for first in tl.range(0, story.end, SCALARS_TILE, num_stages=1):
        rows = kept_facts(story, mask, first, SCALARS_TILE)
        terms += load_scalars(passes.scalars, rows, GATE) * load_per_row(grads.gates, rows)
    return tl.sum(tl.sum(terms, 1), 0)


@triton.jit(noinline=True)
def output_layer_backward(
    mask: tl.tensor,
    layers: Layers,
    passes: Passes,
    logits_grad: Sequences,
    grads: Gradients,
    story: Samples,
    META: tl.constexpr,
) -> None:
    """Compute dz, and this pass's gradients of the biases, the output weight and the matches' weights."""
    TILES: tl.constexpr = META.scores
    if not META.is_dmn:
        mean_gate_grad = _mean_gate_grad(mask, passes, grads, story)
    for first_unit in tl.range(0, META.size, TILES.columns, num_stages=1):
        units = column_tile(first_unit, TILES.columns)
        out_weight, zero = load_parameter(layers.out_weight, units, META.size), zeros(TILES.rows, TILES.columns)
        bias_grad, out_weight_grad, out_bias_grad = zero, zero, zero
        question_weight_grad, memory_weight_grad = zero, zero
        for first_fact in tl.range(0, story.end, TILES.rows, num_stages=1):
            rows = kept_facts(story, mask, first_fact, TILES.rows)
            gate, gate_grad = load_scalars(passes.scalars, rows, GATE), load_per_row(grads.gates, rows)
            score_grad = gate * (gate_grad * (1 - gate) if META.is_dmn else gate_grad - mean_gate_grad)
            score_grad += load_float(logits_grad, rows, column_tile(0, 1), 1)
            hidden = load_float(passes.hidden, rows, units, META.size)
            grad = score_grad * out_weight * (1 - hidden * hidden)
            store(grads.hidden, rows, units, META.size, grad)
            bias_grad += grad
            out_weight_grad += score_grad * hidden
            out_bias_grad += score_grad
            if META.is_dmn:
                question_weight_grad += grad * load_scalars(passes.scalars, rows, QUESTION_MATCH)
                memory_weight_grad += grad * load_scalars(passes.scalars, rows, MEMORY_MATCH)
        store_vector(grads.vectors, story, GATE_BIAS, units, META.size, _sum_over_facts(bias_grad))
        store_vector(grads.vectors, story, OUT_WEIGHT, units, META.size, _sum_over_facts(out_weight_grad))
        store_vector(grads.vectors, story, OUT_BIAS, units, META.size, _sum_over_facts(out_bias_grad))
        if META.is_dmn:
            store_vector(grads.vectors, story, MATCH_WEIGHTS, units, META.size, _sum_over_facts(question_weight_grad))
            store_vector(grads.vectors, story, MATCH_WEIGHTS + 1, units, META.size, _sum_over_facts(memory_weight_grad))
    tl.debug_barrier()


@triton.jit
def _match_grads(layers: Layers, hidden_grad: Sequences, rows: Rows, TILES: tl.constexpr) -> tl.tuple:
    """Compute the gradients [R,1] of the question's match and the memory's, from dz."""
    question_terms = zeros(TILES.rows, TILES.columns)
    memory_terms = question_terms
    for first in tl.range(0, TILES.inputs, TILES.columns, num_stages=1):
        units = column_tile(first, TILES.columns)
        grad = load(hidden_grad, rows, units, TILES.inputs)
        question_weight, memory_weight = match_weights(
            layers, units, TILES.inputs, TILES.output_stride, TILES.input_stride
        )
        question_terms += grad * question_weight
        memory_terms += grad * memory_weight
    return tl.sum(question_terms, 1, keep_dims=True), tl.sum(memory_terms, 1, keep_dims=True)


@triton.jit
def _through_feature(feature: tl.tensor, grad: tl.tensor, facts: tl.tensor, probe: tl.tensor) -> tl.tuple:
    """Turn a vector feature's gradient into those of the facts and the probe. A distance of 0 has no gradient."""
    signed_grad = tl.where(facts > probe, grad, tl.where(facts < probe, -grad, 0.0))
    is_unpaired, is_product = feature < FIRST_PRODUCT, feature < FIRST_DISTANCE
    to_facts = tl.where(
        is_unpaired, tl.where(feature == FACT, grad, 0.0), tl.where(is_product, grad * probe, signed_grad)
    )
    to_probe = tl.where(
        is_unpaired, tl.where(feature == FACT, 0.0, grad), tl.where(is_product, grad * facts, -signed_grad)
    )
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
    META: tl.constexpr,
) -> None:
    """Turn dz into the gradients of the facts, the question, the memory and the keys."""
    TILES: tl.constexpr = META.scores
    FIRST_FEATURE: tl.constexpr = FACT if META.is_dmn else FIRST_PRODUCT
    for first_column in tl.range(0, META.size, TILES.columns, num_stages=1):
        columns, zero = column_tile(first_column, TILES.columns), zeros(TILES.rows, TILES.columns)
        question_grad, memory_grad = zero, zero
        question_key_grad, memory_key_grad = zeros(1, TILES.columns), zeros(1, TILES.columns)
        for first_fact in tl.range(0, story.end, TILES.rows, num_stages=1):
            rows = kept_facts(story, mask, first_fact, TILES.rows)
            tile = load_float(facts, rows, columns, META.size)
            facts_grad = load(grads.facts, with_valid(rows, rows.valid & has_later_pass), columns, META.size)
            if META.is_dmn:
                question_match_grad, memory_match_grad = _match_grads(layers, grads.hidden, rows, TILES)
                facts_grad += question_match_grad * load_vector(passes.vectors, story, QUESTION_KEY, columns, META.size)
                facts_grad += memory_match_grad * load_vector(passes.vectors, story, MEMORY_KEY, columns, META.size)
                question_key_grad += _sum_over_facts(question_match_grad * tile)
                memory_key_grad += _sum_over_facts(memory_match_grad * tile)
            for feature in tl.range(FIRST_FEATURE, VECTOR_FEATURES, num_stages=1):
                weight, slot = layers.gate_weight + (feature - FIRST_FEATURE) * META.size, probe_slot(feature)
                probe = load_vector(passes.vectors, story, slot, columns, META.size)
                grad = add_product(grads.hidden, rows, weight, columns, zero, TILES)
                to_facts, to_probe = _through_feature(feature, grad, tile, probe)
                facts_grad += to_facts
                question_grad += tl.where(slot == QUESTION, to_probe, 0.0)
                memory_grad += tl.where(slot == MEMORY, to_probe, 0.0)
            store(grads.facts, rows, columns, META.size, facts_grad)
        add_to_vector(grads.running, story, QUESTION, columns, META.size, _sum_over_facts(question_grad))
        add_to_vector(grads.running, story, MEMORY, columns, META.size, _sum_over_facts(memory_grad))
        if META.is_dmn:
            store_vector(grads.vectors, story, QUESTION_KEY, columns, META.size, question_key_grad)
            store_vector(grads.vectors, story, MEMORY_KEY, columns, META.size, memory_key_grad)
    tl.debug_barrier()


@triton.jit(noinline=True)
def keys_backward(layers: Layers, grads: Gradients, story: Samples, LOOP: tl.constexpr) -> None:
    """Add B.T @ dkey to the gradients of the memory and the question."""
    for iteration in tl.range(0, 2 * tl.cdiv(LOOP.size, LOOP.columns), num_stages=1):
        tile, is_question = split_index(iteration, 2)
        key_grad, first = from_block(grads.vectors, MEMORY_KEY + is_question, LOOP.size), tile * LOOP.columns
        grad = streamed_product_backward(key_grad, vector_row(story), layers.bilinear, first, 1, 0, LOOP.size, LOOP)
        slot = tl.where(is_question == 1, QUESTION, MEMORY)
        add_to_vector(grads.running, story, slot, column_tile(first, LOOP.columns), LOOP.size, grad)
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
    META: tl.constexpr,
) -> None:
    """Compute partial sums of dW as `weight_gradient` does, recomputing the features and summing over the passes too.

    `partial` is [parts, H, stride], with the vector features side by side. Each tile lies within one feature.
    """
    FEATURES: tl.constexpr = META.width // META.inputs
    rest, input_tile = split_index(tl.program_id(0), tl.cdiv(META.inputs, META.columns))
    rest, block = split_index(rest, FEATURES)
    part, unit_tile = split_index(rest, tl.cdiv(META.outputs, META.rows))
    units, columns = column_tile(unit_tile * META.rows, META.rows), column_tile(input_tile * META.columns, META.columns)
    feature = VECTOR_FEATURES - FEATURES + block
    probes = from_block(vectors, probe_slot(feature), META.inputs)
    total = zeros(META.rows, META.columns)
    for tile in tl.range(part, count_flat_tiles(batch, length, META.depth), parts, num_stages=1):
        rows = without_padding(flat_rows(0, tile, batch, length, META.depth), mask, length)
        if any_valid(rows):
            values = load(facts, rows, columns, META.inputs)
            for run in tl.range(0, runs, num_stages=1):
                run_rows = Rows(run, rows.sample, rows.step, rows.valid)
                features = feature_tile(feature, values, load(probes, run_rows, columns, META.inputs))
                total = matmul(tl.trans(load(hidden_grad, run_rows, units, META.outputs)), features, total, META)
    store_part(partial + block * META.inputs, part, unit_tile * META.rows, columns, total, META.inputs, META)
