"""Bi-attention's backward pass, which recomputes the scores.

With A for the c2q weights, P for the pooling weights, and C and Q for the context and the query:

    d pooled = sum_t d q2c[t] for "max", and A.T @ d q2c for "coattention"
    d A = d c2q @ Q.T, plus d q2c @ pooled.T for "coattention"        d P = C @ d pooled.T
    d scores = A * (d A - sum_j A * d A) + P * (d P - sum_t P * d P)
    d Q = A.T @ d c2q        d C = P @ d pooled

In "max" mode the second term of d scores goes to each row's best position alone. The scores' own gradients are
those of the similarity, and the concatenation adds the terms of its two products.

The pooled vectors feed every row, so their gradient is summed first, by `max_pool_backward` or
`coattention_pool_backward`. Then `attend_backward` gives all other gradients in one pass over the rows.
A softmax's gradient subtracts the weighted mean of the gradients in its row; when a row has several tiles,
`mean_weight_grads` finds that beforehand.

When the inputs lie far from zero, the gradients in a softmax's row share a large part, which subtracting their mean
has to cancel. An error that is small beside that part can be larger than the result, so three precautions are taken:

- Recomputed scores may round differently from forward's, and then A does not add up to 1. Means are therefore divided
  by the actual sum of A.
- The mean of d A is taken a second time, after the first has been subtracted, which recovers its rounding error.
- The mean of d P is `pooled . d pooled`. A pooled vector is subtracted from C and from `pooled` before the products.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastmc._kernels.bi_attention import Operands, Outputs, Saved, load_context, pooling_place, row_weights
from fastmc._kernels.softmax import load_normaliser, normalised, reciprocal
from fastmc._kernels.tiles import (
    Rows,
    View,
    accumulate,
    load,
    load_entries,
    load_vector,
    of_sample,
    product,
    row_start,
    select,
    split_index,
    store,
    store_entries,
    zeros,
)
from fastmc._kernels.trilinear_similarity import (
    KeyGrads,
    RawQuery,
    add_key_grads,
    add_term_grads,
    hold,
    load_input,
    load_pairs,
    own_copy,
    score_tile,
    scored_context_grad,
)


class Upstream(NamedTuple):
    outputs: Outputs
    pooled: View | None  # float32 [B,P,D]
    row_means: Any  # float32 [B,T], or None if the query has one tile


class Grads(NamedTuple):
    scored_context: View  # [B,T,D]; float32 if the query has several tiles
    context: View | None  # likewise; None if one tensor is both scored and attended to
    keys: KeyGrads
    query: View  # partial sums like those of the keys, for the query that is attended to


@triton.jit
def _c2q_grad(upstream: Outputs, rows: Rows, columns: tl.tensor, context: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    if PLAN.concat:
        through_product = load(upstream.c2q, rows, columns, PLAN.width, 2, 4).to(tl.float32) * context
        grad = (load(upstream.c2q, rows, columns, PLAN.width, 1, 4) + through_product).to(context.dtype)
    else:
        grad = load(upstream.c2q, rows, columns, PLAN.width)
    return grad


@triton.jit
def _q2c_grad(upstream: Outputs, rows: Rows, columns: tl.tensor, context: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    if PLAN.concat:
        grad = load(upstream.q2c, rows, columns, PLAN.width, 3, 4).to(tl.float32) * context
    else:
        grad = load(upstream.q2c, rows, columns, PLAN.width).to(tl.float32)
    return grad


@triton.jit
def _recompute(
    operands: Operands, saved: Saved, rows: Rows, queries: Rows, held: tl.tuple, PLAN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The tile's scores and c2q weights."""
    scores = score_tile(operands.scoring, rows, queries, held, PLAN)
    return scores, row_weights(scores, load_normaliser(saved.by_row, rows), rows, queries)


@triton.jit
def _load_pool(pools: View, rows: Rows, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The one pooled vector of "max", or its gradient."""
    return load_vector(row_start(pools, rows.sample, 0, WIDTH), columns, WIDTH)


@triton.jit
def _load_first_pool(pools: View, queries: Rows, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Coattention's pooled vector [1,C] for the first kept query of the tile, or zeros if the tile keeps none."""
    first = tl.min(tl.where(queries.kept, queries.positions, queries.length), 0)
    addresses = row_start(pools, queries.sample, first, WIDTH) + columns[None, :]
    return tl.load(addresses, (columns < WIDTH)[None, :] & (first < queries.length), other=0.0)


@triton.jit
def _weight_grads(
    operands: Operands, saved: Saved, upstream: Upstream, rows: Rows, queries: Rows, PLAN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The gradients of the c2q weights, and of the pooling weights less their weighted mean.

    The second is [rows, queries] for "coattention", and [rows, 1] for "max".
    """
    WIDTH: tl.constexpr = PLAN.width
    weight_grad = zeros(PLAN.rows, PLAN.queries)
    pool_weights_grad = zeros(PLAN.rows, PLAN.queries if PLAN.coattention else PLAN.depth)
    mean_terms = zeros(PLAN.queries, PLAN.depth)
    for first in range(0, WIDTH, PLAN.depth):
        columns = first + tl.arange(0, PLAN.depth)
        context = load_context(operands, rows, columns, PLAN)
        c2q_grad = _c2q_grad(upstream.outputs, rows, columns, context, PLAN)
        weight_grad = product(c2q_grad, tl.trans(load_input(operands.query, queries, columns, PLAN)), weight_grad, PLAN)
        if PLAN.coattention:
            pooled = load(saved.pooled, queries, columns, WIDTH)
            pooled_grad = load(upstream.pooled, queries, columns, WIDTH).to(context.dtype)
            q2c_grad = _q2c_grad(upstream.outputs, rows, columns, context, PLAN)
            weight_grad = product(q2c_grad, tl.trans(pooled), weight_grad, PLAN)
            centre = _load_first_pool(saved.pooled, queries, columns, WIDTH)
            context, pooled = context - centre, pooled - centre
            pool_weights_grad = product(context, tl.trans(pooled_grad), pool_weights_grad, PLAN)
            mean_terms += pooled.to(tl.float32) * pooled_grad
        else:
            centred = context - _load_pool(saved.pooled, rows, columns, WIDTH)
            pool_weights_grad += centred * _load_pool(upstream.pooled, rows, columns, WIDTH)
    if upstream.outputs.weights is not None:
        weight_grad += load_pairs(upstream.outputs.weights, rows, queries)
    if not PLAN.coattention:
        pool_weights_grad = tl.sum(pool_weights_grad, 1)[:, None]
    else:
        pool_weights_grad -= tl.sum(mean_terms, 1)[None, :]
    return weight_grad, pool_weights_grad


@triton.jit
def _pool_weights(
    operands: Operands, saved: Saved, rows: Rows, queries: Rows, start: tl.tensor, scores: tl.tensor, PLAN: tl.constexpr
) -> tl.tensor:
    """The pooling weights: [rows, queries] for "coattention", and [rows, 1] for "max"."""
    pools = select(operands.context_mask, rows.sample, start, rows.length, PLAN.rows).kept
    if PLAN.coattention:
        by_pool = load_normaliser(saved.by_pool, queries)
        allowed = pools[:, None] & queries.kept[None, :]
        pool_weights = normalised(scores, by_pool.row_max[None, :], by_pool.scale[None, :], allowed)
    else:
        row_max, scale = tl.load(saved.by_pool.row_max + rows.sample), tl.load(saved.by_pool.scale + rows.sample)
        pool_weights = normalised(load_entries(saved.by_row.row_max, rows), row_max, scale, pools)[:, None]
    return pool_weights


@triton.jit(do_not_specialize=["context_len", "span"])
def max_pool_backward(
    operands: Operands, upstream: Outputs, partial: tl.tensor, context_len: int, span: int, PLAN: tl.constexpr
) -> None:
    """Fill `partial` [B, spans, D]. One program for each span and tile of columns."""
    slot, chunk = split_index(tl.program_id(0), tl.cdiv(PLAN.width, PLAN.columns))
    sample, part = split_index(slot, tl.cdiv(context_len, span))
    columns = chunk * PLAN.columns + tl.arange(0, PLAN.columns)
    sums = zeros(PLAN.rows, PLAN.columns)
    for start in range(part * span, tl.minimum(part * span + span, context_len), PLAN.rows):
        rows = select(operands.computed_mask, sample, start, context_len, PLAN.rows)
        sums += _q2c_grad(upstream, rows, columns, load_context(operands, rows, columns, PLAN), PLAN)
    tl.store(partial + slot.to(tl.int64) * PLAN.width + columns, tl.sum(sums, 0), columns < PLAN.width)


@triton.jit(do_not_specialize=["context_len", "query_len", "span"])
def coattention_pool_backward(
    operands: Operands,
    saved: Saved,
    upstream: Outputs,
    partial: View,
    context_len: int,
    query_len: int,
    span: int,
    PLAN: tl.constexpr,
) -> None:
    """Fill `partial` [B * spans, J, D], with the work divided as in `pool_context`."""
    queries, part, columns = pooling_place(operands, context_len, query_len, span, PLAN)
    sums = zeros(PLAN.queries, PLAN.columns)
    for start in range(part * span, tl.minimum(part * span + span, context_len), PLAN.rows):
        rows = select(operands.computed_mask, queries.sample, start, context_len, PLAN.rows)
        held = hold(operands.scoring.context, rows, PLAN)
        _, weights = _recompute(operands, saved, rows, queries, held, PLAN)
        context = held[0] if PLAN.held else load_context(operands, rows, columns, PLAN)
        q2c_grad = _q2c_grad(upstream, rows, columns, context, PLAN).to(context.dtype)
        sums = product(tl.trans(weights.to(context.dtype)), q2c_grad, sums, PLAN)
    slot = queries.sample * tl.cdiv(context_len, span) + part
    store(partial, of_sample(queries, slot), columns, PLAN.width, sums)


@triton.jit(do_not_specialize=["context_len", "query_len"])
def mean_weight_grads(
    operands: Operands, saved: Saved, upstream: Upstream, context_len: int, query_len: int, PLAN: tl.constexpr
) -> None:
    """Fill `upstream.row_means`. One program for each tile of context rows."""
    sample, tile = split_index(tl.program_id(0), tl.cdiv(context_len, PLAN.rows))
    rows = select(operands.computed_mask, sample, tile * PLAN.rows, context_len, PLAN.rows)
    mean, total = zeros(PLAN.rows), zeros(PLAN.rows)
    for start in range(0, query_len, PLAN.queries):
        queries = select(operands.query_mask, sample, start, query_len, PLAN.queries)
        _, weights = _recompute(operands, saved, rows, queries, (), PLAN)
        weight_grad, _centred = _weight_grads(operands, saved, upstream, rows, queries, PLAN)
        earlier_mean, earlier_total = mean, total
        total += tl.sum(weights, 1)
        for _round in tl.static_range(2):  # The second round corrects the rounding error of the first.
            excess = earlier_total * (earlier_mean - mean) + tl.sum(weights * (weight_grad - mean[:, None]), 1)
            mean += excess * reciprocal(total)
    store_entries(upstream.row_means, rows, mean)


@triton.jit
def _attended_context_grad(
    operands: Operands,
    saved: Saved,
    upstream: Upstream,
    rows: Rows,
    queries: Rows,
    columns: tl.tensor,
    weights: tl.tensor,
    pool_weights: tl.tensor,
    first_tile: tl.tensor,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """The tile's share of the context's gradient that does not pass through the scores."""
    WIDTH: tl.constexpr = PLAN.width
    once = zeros(PLAN.rows, PLAN.columns)  # the terms that are no sum over the query
    if PLAN.coattention:
        context_grad = product(
            pool_weights, load(upstream.pooled, queries, columns, WIDTH).to(pool_weights.dtype), None, PLAN
        )
    else:
        context_grad = once
        once = pool_weights * _load_pool(upstream.pooled, rows, columns, WIDTH)
    if PLAN.concat:
        once += load(upstream.outputs.c2q, rows, columns, WIDTH, 0, 4)
        c2q = product(weights, load_input(operands.query, queries, columns, PLAN), None, PLAN)
        context_grad += c2q * load(upstream.outputs.c2q, rows, columns, WIDTH, 2, 4)
        on_product = load(upstream.outputs.q2c, rows, columns, WIDTH, 3, 4)
        if PLAN.coattention:
            context_grad += product(weights, load(saved.pooled, queries, columns, WIDTH), None, PLAN) * on_product
        else:
            once += _load_pool(saved.pooled, rows, columns, WIDTH) * on_product
    return context_grad + tl.where(first_tile, once, 0.0)


@triton.jit
def _add_to_rows(
    view: View, rows: Rows, columns: tl.tensor, WIDTH: tl.constexpr, grad: tl.tensor, started: tl.tensor
) -> None:
    accumulate(view, rows, columns, WIDTH, tl.where(rows.kept[:, None], grad, 0.0), started)


@triton.jit(do_not_specialize=["context_len", "query_len", "span"])
def attend_backward(
    operands: Operands,
    saved: Saved,
    upstream: Upstream,
    source: RawQuery,
    grads: Grads,
    context_len: int,
    query_len: int,
    span: int,
    PLAN: tl.constexpr,
) -> None:
    """One program for each `span` rows of a sample. It alone adds to those rows and to its partial sums."""
    WIDTH: tl.constexpr = PLAN.width
    dtype: tl.constexpr = operands.scoring.keys.dtype.element_ty
    sample, part = split_index(tl.program_id(0), tl.cdiv(context_len, span))
    own_rows = PLAN.rows if PLAN.one_tile else tl.minimum(span, context_len - part * span)
    for query_start in tl.range(0, 1 if PLAN.one_tile else query_len, PLAN.queries, num_stages=1, disable_licm=True):
        queries = select(operands.query_mask, sample, query_start, query_len, PLAN.queries)
        for done in tl.range(0, own_rows, PLAN.rows, num_stages=1, disable_licm=True):
            start = part * span + done
            rows = select(operands.computed_mask, sample, start, context_len, PLAN.rows)
            scores, weights = _recompute(operands, saved, rows, queries, (), PLAN)
            pool_weights = _pool_weights(operands, saved, rows, queries, start, scores, PLAN)
            weight_grad, pool_weights_grad = _weight_grads(operands, saved, upstream, rows, queries, PLAN)

            if PLAN.one_tile:
                weights *= reciprocal(tl.sum(weights, 1))[:, None]
                weight_grad -= tl.sum(weights * weight_grad, 1)[:, None]
                mean = tl.sum(weights * weight_grad, 1)  # what rounding left of the mean
            else:
                mean = load_entries(upstream.row_means, rows)
            through_pool = pool_weights * pool_weights_grad
            if PLAN.coattention:
                pool_weights = pool_weights.to(dtype)
            else:
                is_best = queries.positions[None, :] == load_entries(saved.best, rows)[:, None]
                through_pool = tl.where(is_best, through_pool, 0.0)
            score_grad = weights * (weight_grad - mean[:, None]) + through_pool
            add_term_grads(grads.keys, queries, score_grad, done > 0)
            row_sums = tl.sum(score_grad, 1)
            score_grad, weights = score_grad.to(dtype), weights.to(dtype)

            # Two loops, since one would hold both orientations of each tile above, and spill.
            for first in range(0, WIDTH, PLAN.columns):
                columns = first + tl.arange(0, PLAN.columns)
                scored = load_input(operands.scoring.context, rows, columns, PLAN)
                add_key_grads(grads.keys, queries, columns, scored, score_grad, done > 0, PLAN)
                context = scored if operands.context is None else load_input(operands.context, rows, columns, PLAN)
                c2q_grad = _c2q_grad(upstream.outputs, rows, columns, context, PLAN)
                query_grad = product(tl.trans(weights), c2q_grad, None, PLAN)
                accumulate(grads.query, own_copy(queries), columns, WIDTH, query_grad, done > 0)
            for first in range(0, WIDTH, PLAN.columns):
                columns = first + tl.arange(0, PLAN.columns)
                grad = _attended_context_grad(
                    operands, saved, upstream, rows, queries, columns, weights, pool_weights, query_start == 0, PLAN
                )
                if grads.context is not None:
                    _add_to_rows(grads.context, rows, columns, WIDTH, grad, query_start > 0)
                    grad = tl.zeros_like(grad)
                grad += scored_context_grad(source, queries, columns, score_grad, row_sums, PLAN)
                _add_to_rows(grads.scored_context, rows, columns, WIDTH, grad, query_start > 0)
            tl.debug_barrier()
