"""The episodic memory's gate for each fact c of a story, from the question q and the memory m.

    features = [c, m, q, c*q, c*m, |c-q|, |c-m|, c . (B @ q), c . (B @ m)]
    hidden = tanh(features @ W.T + bias)
    score = hidden . out_weight + out_bias
    gate = sigmoid(score)

DMN+ has only the two products and the two distances, and replaces the sigmoid by a softmax over the story's facts.

In the code, the first seven features are the vector features, and the last two, which are scalars, are the matches.
B @ q and B @ m are the keys. A feature's probe is whichever of q and m it uses.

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


@triton.jit
def _vector_feature_terms(
    facts: Sequences,
    layers: Layers,
    vectors: Sequences,
    story: Samples,
    rows: Rows,
    units: tl.tensor,
    FIRST_FEATURE: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.tensor:
    """The vector features' contribution to the hidden layer's `units`, before the tanh."""
    total, tiles_in_feature = zeros(TILES.rows, TILES.columns), tl.cdiv(TILES.inputs, TILES.depth)
    for iteration in range(0, run_time_bound(VECTOR_FEATURES - FIRST_FEATURE) * tiles_in_feature):
        block, tile = split_index(iteration, tiles_in_feature)
        columns = column_tile(tile * TILES.depth, TILES.depth)
        probe = load_vector(vectors, story, probe_slot(FIRST_FEATURE + block), columns, TILES.inputs)
        values = feature_tile(FIRST_FEATURE + block, load(facts, rows, columns, TILES.inputs), probe)
        start = layers.gate_weight + block * (TILES.inputs * TILES.input_stride)
        total = matmul(values, load_weight(start, tile * TILES.depth, units, TILES).to(values.dtype), total, TILES)
    return total


@triton.jit(noinline=True)
def score_facts(
    facts: Sequences, mask: tl.tensor, layers: Layers, passes: Passes, story: Samples, META: tl.constexpr
) -> None:
    """Compute and store each fact's score, with the hidden layer and the matches that backward needs."""
    TILES: tl.constexpr = META.scores
    for first_fact in tl.range(0, story.end, TILES.rows, num_stages=1):
        rows = kept_facts(story, mask, first_fact, TILES.rows)
        if META.is_dmn:
            question_match, memory_match = _matches(facts, passes.vectors, story, rows, TILES)
            store_scalars(passes.scalars, rows, QUESTION_MATCH, question_match)
            store_scalars(passes.scalars, rows, MEMORY_MATCH, memory_match)
        scores = zeros(TILES.rows, 1) + tl.load(layers.out_bias).to(tl.float32)
        for first_unit in tl.range(0, META.size, TILES.columns, num_stages=1):
            units = column_tile(first_unit, TILES.columns)
            total = _vector_feature_terms(
                facts, layers, passes.vectors, story, rows, units, FACT if META.is_dmn else FIRST_PRODUCT, TILES
            )
            if META.is_dmn:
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
