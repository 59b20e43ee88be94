"""The episodic memory's gate for each fact c of a story, from the question q and the memory m.

    features = [c, m, q, c*q, c*m, |c-q|, |c-m|, c . (B @ q), c . (B @ m)]
    hidden = tanh(features @ W.T + bias)
    score = hidden . out_weight + out_bias
    gate = sigmoid(score)

DMN+ has only the two products and the two distances, and replaces the sigmoid by a softmax over the story's facts.

In the code, the first seven features are the vector features, and the last two, which are scalars, are the matches.
B @ q and B @ m are the keys. A feature's probe is whichever of q and m it uses.

Only c*m and |c-m| need a product with a tile of facts in every pass. The terms of c, c*q and |c-q| are the same in all
passes, so the first one stores their sum. The terms of m and q are the same for all facts, so each is one vector.

The story's program takes a tile of facts at a time. Features exist only as tiles in registers, and are never written to
memory. `gate_scores_backward.py` has the gradients.
"""

import triton
import triton.language as tl

from fastmc._kernels.linear import load_weight
from fastmc._kernels.scan_steps import Samples
from fastmc._kernels.sequences import (
    Rows,
    Sequences,
    column_tile,
    from_block,
    load,
    row_starts,
    run_time_bound,
    steps_of,
    store,
    store_per_row,
)
from fastmc._kernels.state_product import streamed_products
from fastmc._kernels.story import (
    GATE,
    MEMORY,
    MEMORY_KEY,
    MEMORY_MATCH,
    QUESTION,
    QUESTION_KEY,
    QUESTION_MATCH,
    SCORE,
    Layers,
    Passes,
    Terms,
    kept_facts,
    load_parameter,
    load_scalars,
    load_vector,
    store_scalars,
    store_vector,
    vector_row,
)
from fastmc._kernels.tiles import matmul, split_index, tanh, zeros

# The vector features are numbered as in the DMN's weight: c, m, q, c*q, c*m, |c-q|, |c-m|.
FACT = tl.constexpr(0)
FIRST_PRODUCT = tl.constexpr(3)
FIRST_DISTANCE = tl.constexpr(5)
VECTOR_FEATURES = tl.constexpr(7)
PROBE_DEPTH = tl.constexpr(32)  # inputs in a tile of a probe's product
SCALARS_TILE = tl.constexpr(128)  # facts in a tile of scalars


@triton.jit
def probe_slot(feature: tl.tensor) -> tl.tensor:
    """The slot of the feature's probe: MEMORY or QUESTION."""
    has_memory = (feature == FACT + 1) | (feature == FIRST_PRODUCT + 1) | (feature == FIRST_DISTANCE + 1)
    return tl.where(has_memory, MEMORY, QUESTION)


@triton.jit
def feature_tile(feature: tl.tensor, facts: tl.tensor, probe: tl.tensor) -> tl.tensor:
    """Compute a tile of vector feature number `feature`, in the dtype of `facts`."""
    unpaired = tl.where(feature == FACT, facts, probe)
    paired = tl.where(feature < FIRST_DISTANCE, facts * probe, tl.abs(facts - probe))
    return tl.where(feature < FIRST_PRODUCT, unpaired, paired).to(facts.dtype)


@triton.jit
def match_weights(
    layers: Layers, units: tl.tensor, SIZE: tl.constexpr, COLUMN_STRIDE: tl.constexpr, ROW_STRIDE: tl.constexpr
) -> tl.tuple:
    """Load the gate weight's last two columns, which multiply the question's match and the memory's."""
    start = layers.gate_weight + VECTOR_FEATURES * SIZE * COLUMN_STRIDE
    question_weight = load_parameter(start, units, SIZE, ROW_STRIDE)
    return question_weight, load_parameter(start + COLUMN_STRIDE, units, SIZE, ROW_STRIDE)


@triton.jit(noinline=True)
def make_keys(layers: Layers, vectors: Sequences, story: Samples, LOOP: tl.constexpr) -> None:
    """Compute and store B @ m and B @ q."""
    for iteration in tl.range(0, 2 * tl.cdiv(LOOP.size, LOOP.columns), num_stages=1):
        tile, is_question = split_index(iteration, 2)
        probe = from_block(vectors, tl.where(is_question == 1, QUESTION, MEMORY), LOOP.size)
        key = streamed_products(probe, vector_row(story), layers.bilinear, tile * LOOP.columns, 1, LOOP.size, LOOP)[0]
        columns = column_tile(tile * LOOP.columns, LOOP.columns)
        store_vector(vectors, story, MEMORY_KEY + is_question, columns, LOOP.size, key)
    tl.debug_barrier()


@triton.jit
def _matches(facts: Sequences, vectors: Sequences, story: Samples, rows: Rows, TILES: tl.constexpr) -> tl.tuple:
    """Each fact's dot products [R,1] with the question's key and the memory's."""
    with_question = zeros(TILES.rows, TILES.columns)
    with_memory = with_question
    for first in tl.range(0, TILES.inputs, TILES.columns, num_stages=1):
        columns = column_tile(first, TILES.columns)
        tile = load(facts, rows, columns, TILES.inputs)
        with_question += tile * load_vector(vectors, story, QUESTION_KEY, columns, TILES.inputs)
        with_memory += tile * load_vector(vectors, story, MEMORY_KEY, columns, TILES.inputs)
    return tl.sum(with_question, 1, keep_dims=True), tl.sum(with_memory, 1, keep_dims=True)


@triton.jit(noinline=True)
def make_probe_terms(layers: Layers, vectors: Sequences, terms: Terms, story: Samples, TILES: tl.constexpr) -> None:
    """Compute and store the term of the feature m, and in the first pass that of q."""
    for iteration in tl.range(0, tl.where(story.run == 0, 2, 1) * tl.cdiv(TILES.outputs, TILES.columns), num_stages=1):
        is_question, tile = split_index(iteration, tl.cdiv(TILES.outputs, TILES.columns))
        feature, units = FACT + 1 + is_question, column_tile(tile * TILES.columns, TILES.columns)
        start, total = (
            layers.gate_weight + feature * (TILES.inputs * TILES.input_stride),
            zeros(PROBE_DEPTH, TILES.columns),
        )
        probe = row_starts(vectors, vector_row(story), TILES.inputs) + probe_slot(feature) * TILES.inputs
        for first in tl.range(0, TILES.inputs, PROBE_DEPTH, num_stages=1):
            inputs = first + tl.arange(0, PROBE_DEPTH)[:, None]
            pointers = start + inputs * TILES.input_stride + units * TILES.output_stride
            weights = tl.load(pointers, (inputs < TILES.inputs) & (units < TILES.outputs), other=0.0)
            total += weights.to(tl.float32) * tl.load(probe + inputs, inputs < TILES.inputs, other=0.0)
        store_vector(terms.of_probes, story, is_question, units, TILES.outputs, tl.sum(total, 0, keep_dims=True))
    tl.debug_barrier()


@triton.jit
def _add_feature_terms(
    facts: Sequences,
    layers: Layers,
    vectors: Sequences,
    story: Samples,
    rows: Rows,
    units: tl.tensor,
    total: tl.tensor,
    LAST: tl.constexpr,
    COUNT: tl.constexpr,
    IS_DMN: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.tensor:
    """Add COUNT features' terms in the hidden layer's `units`: the distance LAST, its probe's product, and then c."""
    tiles_in_feature = tl.cdiv(TILES.inputs, TILES.depth)
    for iteration in range(0, run_time_bound(COUNT) * tiles_in_feature):
        position, tile = split_index(iteration, tiles_in_feature)
        feature = tl.where(position < 2, LAST - position * (FIRST_DISTANCE - FIRST_PRODUCT), FACT)
        block = feature if IS_DMN else feature - FIRST_PRODUCT
        columns = column_tile(tile * TILES.depth, TILES.depth)
        probe = load_vector(vectors, story, probe_slot(feature), columns, TILES.inputs)
        values = feature_tile(feature, load(facts, rows, columns, TILES.inputs), probe)
        start = layers.gate_weight + block * (TILES.inputs * TILES.input_stride)
        total = matmul(values, load_weight(start, tile * TILES.depth, units, TILES).to(values.dtype), total, TILES)
    return total


@triton.jit(noinline=True)
def score_facts(
    facts: Sequences, mask: tl.tensor, layers: Layers, passes: Passes, terms: Terms, story: Samples, META: tl.constexpr
) -> None:
    """Compute and store each fact's score, with the hidden layer and the matches that backward needs."""
    TILES: tl.constexpr = META.scores
    FIXED: tl.constexpr = 3 if META.is_dmn else 2  # the features of a fact that no pass changes
    for first_fact in tl.range(0, story.end, TILES.rows, num_stages=1):
        rows = kept_facts(story, mask, first_fact, TILES.rows)
        if META.is_dmn:
            question_match, memory_match = _matches(facts, passes.vectors, story, rows, TILES)
            store_scalars(passes.scalars, rows, QUESTION_MATCH, question_match)
            store_scalars(passes.scalars, rows, MEMORY_MATCH, memory_match)
        scores = zeros(TILES.rows, 1) + tl.load(layers.out_bias).to(tl.float32)
        for first_unit in tl.range(0, META.size, TILES.columns, num_stages=1):
            units = column_tile(first_unit, TILES.columns)
            vectors, total = passes.vectors, zeros(TILES.rows, TILES.columns)
            if story.run == 0:
                total = _add_feature_terms(
                    facts, layers, vectors, story, rows, units, total, FIRST_DISTANCE, FIXED, META.is_dmn, TILES
                )
                store(terms.of_facts, rows, units, META.size, total)
            else:
                total = load(terms.of_facts, rows, units, META.size)
            total = _add_feature_terms(
                facts, layers, vectors, story, rows, units, total, FIRST_DISTANCE + 1, 2, META.is_dmn, TILES
            )
            if META.is_dmn:
                for probe in tl.static_range(2):
                    total += load_vector(terms.of_probes, story, probe, units, META.size)
                question_weight, memory_weight = match_weights(
                    layers, units, META.size, TILES.input_stride, TILES.output_stride
                )
                total += question_match * question_weight + memory_match * memory_weight
            hidden = tanh(total + load_parameter(layers.gate_bias, units, META.size))
            store(passes.hidden, rows, units, META.size, hidden)
            scores += tl.sum(hidden * load_parameter(layers.out_weight, units, META.size), 1, keep_dims=True)
        store_scalars(passes.scalars, rows, SCORE, scores)
    tl.debug_barrier()


@triton.jit
def _softmax_stats(scalars: Sequences, mask: tl.tensor, story: Samples) -> tl.tuple:
    """Return the largest score, and the sum of exp(score - largest)."""
    largest = zeros(SCALARS_TILE, 1) - float("inf")
    for first in tl.range(0, story.end, SCALARS_TILE, num_stages=1):
        rows = kept_facts(story, mask, first, SCALARS_TILE)
        largest = tl.where(rows.valid, tl.maximum(largest, load_scalars(scalars, rows, SCORE)), largest)
    row_max, terms = tl.max(largest, 0, keep_dims=True), zeros(SCALARS_TILE, 1)
    for first in tl.range(0, story.end, SCALARS_TILE, num_stages=1):
        rows = kept_facts(story, mask, first, SCALARS_TILE)
        terms += tl.where(rows.valid, tl.exp(load_scalars(scalars, rows, SCORE) - row_max), 0.0)
    return row_max, tl.sum(terms, 0, keep_dims=True)


@triton.jit
def scores_to_gates(
    scalars: Sequences, mask: tl.tensor, logits: Sequences, padding_score: tl.tensor, story: Samples, META: tl.constexpr
) -> None:
    """Turn the scores into gates, and also write them to `logits`, with `padding_score` in the padding."""
    if not META.is_dmn:
        row_max, row_sum = _softmax_stats(scalars, mask, story)
    for first in tl.range(0, story.length, SCALARS_TILE, num_stages=1):
        rows = kept_facts(story, mask, first, SCALARS_TILE)
        scores = load_scalars(scalars, rows, SCORE)
        store_scalars(scalars, rows, GATE, tl.sigmoid(scores) if META.is_dmn else tl.exp(scores - row_max) / row_sum)
        every_fact = steps_of(story.run, story.indices, first, story.length, SCALARS_TILE)
        store_per_row(logits, every_fact, tl.where(rows.valid, scores, padding_score))
    tl.debug_barrier()
