"""Bi-attention's backward pass, which recomputes the scores.

With A for the c2q weights, P for the pooling weights, and C and Q for the context and the query:

    d pooled = sum_t d q2c[t] for "max", and A.T @ d q2c for "coattention"
    d A = d c2q @ Q.T, plus d q2c @ pooled.T for "coattention"        d P = C @ d pooled.T
    d scores = A * (d A - sum_j A * d A) + P * (d P - sum_t P * d P)
    d Q = A.T @ d c2q        d C = P @ d pooled

In "max" mode the second term of d scores goes only to each row's argmax. From d scores on, the formulas are those of
`trilinear_similarity.py`. With `concat`, the output is [C; c2q; C * c2q; C * q2c], and its gradient [g0; g1; g2; g3]
gives:

    d c2q = g1 + g2 * C        d q2c = g3 * C        d C += g0 + g2 * c2q + g3 * q2c

The pooled vectors feed every row, so their gradient is summed first, by `max_pool_backward` or
`coattention_pool_backward`. Then `attend_backward` computes all other gradients in one pass over the rows. If the
query has several tiles, `mean_weight_grads` runs before it to find each row's mean, sum_j A * d A.

When the inputs lie far from zero, the gradients in a softmax's row share a large part, which subtracting their mean
has to cancel. An error that is small beside that part can be larger than the result, so three precautions are taken:

- Recomputed scores may round differently from forward's, and then A does not add up to 1. Means are therefore divided
  by the actual sum of A.
- The mean of d A is taken a second time, after the first has been subtracted, which recovers its rounding error.
- The mean of d P equals `pooled . d pooled`, but the saved `pooled` was rounded at the magnitude of C. So d P uses
  C - centre, where the centre is a saved pooled vector, and its mean uses the centred pool, P.T @ (C - centre). The
  kernels that sum d pooled compute that too.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastmc._kernels.bi_attention import Operands, Outputs, Saved, load_context, pooling_tile, row_weights
from fastmc._kernels.softmax import load_stats, reciprocal_or_zero, softmax_weights
from fastmc._kernels.tiles import (
    Rows,
    View,
    accumulate,
    load,
    load_per_row,
    load_vector,
    matmul,
    row_start,
    row_tile,
    split_index,
    store,
    store_per_row,
    with_sample,
    zeros,
)
from fastmc._kernels.trilinear_similarity import (
    KeyGrads,
    RawQuery,
    add_key_grads,
    add_term_grads,
    hold_context,
    load_input,
    load_pairs,
    partial_rows,
    score_tile,
    scored_context_grad,
)

# The blocks of `IncomingGrads.pool_sums`.
POOLED_GRAD = tl.constexpr(0)
CENTRED_POOL = tl.constexpr(1)


class IncomingGrads(NamedTuple):
    """The gradients that `attend_backward` reads."""

    outputs: Outputs
    pool_sums: View  # float32 [B,P,2D], with the blocks POOLED_GRAD and CENTRED_POOL
    row_means: Any  # float32 [B,T]: sum_j A * d A, or None if the query has one tile


class Grads(NamedTuple):
    """The gradients that `attend_backward` writes."""

    scored_context: View  # [B,T,D]; float32 if the query has several tiles
    context: View | None  # the same for the context as values; None if one tensor is both
    keys: KeyGrads
    query: View  # partial sums like those of the keys, for the query as values


@triton.jit
def _c2q_grad(
    grad_outputs: Outputs, rows: Rows, columns: tl.tensor, context: tl.tensor, META: tl.constexpr
) -> tl.tensor:
    if META.concat:
        through_product = load(grad_outputs.c2q, rows, columns, META.width, 2, 4).to(tl.float32) * context
        grad = (load(grad_outputs.c2q, rows, columns, META.width, 1, 4) + through_product).to(context.dtype)
    else:
        grad = load(grad_outputs.c2q, rows, columns, META.width)
    return grad


@triton.jit
def _q2c_grad(
    grad_outputs: Outputs, rows: Rows, columns: tl.tensor, context: tl.tensor, META: tl.constexpr
) -> tl.tensor:
    if META.concat:
        grad = load(grad_outputs.q2c, rows, columns, META.width, 3, 4).to(tl.float32) * context
    else:
        grad = load(grad_outputs.q2c, rows, columns, META.width).to(tl.float32)
    return grad


@triton.jit
def _recompute_weights(
    operands: Operands, saved: Saved, rows: Rows, queries: Rows, held: tl.tuple, META: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Recompute a tile's scores, and from the saved statistics its c2q weights."""
    scores = score_tile(operands.scoring, rows, queries, held, META)
    return scores, row_weights(scores, load_stats(saved.row_stats, rows), rows, queries)


@triton.jit
def _load_pool(pools: View, rows: Rows, columns: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr = 0) -> tl.tensor:
    """Load a tile [1,C] of the single pooled vector of "max", or of one block of its `pool_sums`."""
    return load_vector(row_start(pools, rows.sample, 0, WIDTH) + BLOCK * WIDTH, columns, WIDTH)


@triton.jit
def _load_centre(pools: View, queries: Rows, columns: tl.tensor, META: tl.constexpr) -> tl.tensor:
    """Coattention's centre [1,C]: the pooled vector of the first kept query, or zeros if there is none.

    With several tiles it is that of query 0, whose pool is computed even if it is masked. This saves registers.
    """
    WIDTH: tl.constexpr = META.width
    if META.one_tile:
        first_kept = tl.min(tl.where(queries.kept, queries.positions, queries.length), 0)
        addresses = row_start(pools, queries.sample, first_kept, WIDTH) + columns[None, :]
        centre = tl.load(addresses, (columns < WIDTH)[None, :] & (first_kept < queries.length), other=0.0)
    else:
        centre = _load_pool(pools, queries, columns, WIDTH).to(pools.data.dtype.element_ty)
    return centre


@triton.jit
def _mean_pool_weights_grad(pool_sums: View, queries: Rows, DTYPE: tl.constexpr, META: tl.constexpr) -> tl.tensor:
    """Coattention's weighted mean of d P for each query. It has its own loop, since sharing one spills registers."""
    terms = zeros(META.queries, META.depth)
    for first_column in tl.range(0, META.width, META.depth, num_stages=1):
        columns = first_column + tl.arange(0, META.depth)
        pooled_grad = load(pool_sums, queries, columns, META.width, POOLED_GRAD, 2).to(DTYPE)  # rounded as in d P
        terms += load(pool_sums, queries, columns, META.width, CENTRED_POOL, 2) * pooled_grad
    return tl.sum(terms, 1)


@triton.jit
def _weight_grads(
    operands: Operands, saved: Saved, incoming: IncomingGrads, rows: Rows, queries: Rows, META: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return d A, and d P minus its weighted mean over the context.

    The first is [rows, queries]. So is the second for "coattention", while for "max" it is [rows, 1].
    """
    WIDTH: tl.constexpr = META.width
    weight_grad = zeros(META.rows, META.queries)
    pool_weights_grad = zeros(META.rows, META.queries if META.coattention else META.depth)
    for first_column in range(0, WIDTH, META.depth):
        columns = first_column + tl.arange(0, META.depth)
        context = load_context(operands, rows, columns, META)
        c2q_grad = _c2q_grad(incoming.outputs, rows, columns, context, META)
        weight_grad = matmul(c2q_grad, tl.trans(load_input(operands.query, queries, columns, META)), weight_grad, META)
        if META.coattention:
            pooled = load(saved.pooled, queries, columns, WIDTH)
            pooled_grad = load(incoming.pool_sums, queries, columns, WIDTH, POOLED_GRAD, 2).to(context.dtype)
            q2c_grad = _q2c_grad(incoming.outputs, rows, columns, context, META)
            weight_grad = matmul(q2c_grad, tl.trans(pooled), weight_grad, META)
            centred = context - _load_centre(saved.pooled, queries, columns, META)
            pool_weights_grad = matmul(centred, tl.trans(pooled_grad), pool_weights_grad, META)
        else:
            centred = context - _load_pool(saved.pooled, rows, columns, WIDTH)
            centred -= _load_pool(incoming.pool_sums, rows, columns, WIDTH, CENTRED_POOL)
            pool_weights_grad += centred * _load_pool(incoming.pool_sums, rows, columns, WIDTH, POOLED_GRAD)
    if incoming.outputs.weights is not None:
        weight_grad += load_pairs(incoming.outputs.weights, rows, queries)
    if not META.coattention:
        pool_weights_grad = tl.sum(pool_weights_grad, 1)[:, None]
    else:
        DTYPE: tl.constexpr = saved.pooled.data.dtype.element_ty
        pool_weights_grad -= _mean_pool_weights_grad(incoming.pool_sums, queries, DTYPE, META)[None, :]
    return weight_grad, pool_weights_grad


@triton.jit
def _pool_weights(
    operands: Operands, saved: Saved, rows: Rows, queries: Rows, start: tl.tensor, scores: tl.tensor, META: tl.constexpr
) -> tl.tensor:
    """Recompute P: [rows, queries] for "coattention", and [rows, 1] for "max", which needs no `queries` or `scores`."""
    is_pooled = row_tile(operands.context_mask, rows.sample, start, rows.length, META.rows).kept
    if META.coattention:
        pool_stats = load_stats(saved.pool_stats, queries)
        allowed = is_pooled[:, None] & queries.kept[None, :]
        pool_weights = softmax_weights(scores, pool_stats.row_max[None, :], pool_stats.scale[None, :], allowed)
    else:
        row_max, scale = tl.load(saved.pool_stats.row_max + rows.sample), tl.load(saved.pool_stats.scale + rows.sample)
        pool_weights = softmax_weights(load_per_row(saved.row_stats.row_max, rows), row_max, scale, is_pooled)[:, None]
    return pool_weights


@triton.jit(do_not_specialize=["context_len", "span"])
def max_pool_backward(
    operands: Operands,
    saved: Saved,
    grad_outputs: Outputs,
    partial: tl.tensor,
    context_len: int,
    span: int,
    META: tl.constexpr,
) -> None:
    """Write the `pool_sums` of each span, [B, spans, 2D]. A program takes one span of rows and one tile of columns."""
    WIDTH: tl.constexpr = META.width
    slot, column_block = split_index(tl.program_id(0), tl.cdiv(WIDTH, META.columns))
    sample, part = split_index(slot, tl.cdiv(context_len, span))
    columns = column_block * META.columns + tl.arange(0, META.columns)
    centre = load_vector(row_start(saved.pooled, sample.to(tl.int64), 0, WIDTH), columns, WIDTH)
    pooled_grad, centred_pool = zeros(META.rows, META.columns), zeros(META.rows, META.columns)
    for start in range(part * span, tl.minimum(part * span + span, context_len), META.rows):
        rows = row_tile(operands.computed_mask, sample, start, context_len, META.rows)
        context = load_context(operands, rows, columns, META)
        pooled_grad += _q2c_grad(grad_outputs, rows, columns, context, META)
        pool_weights = _pool_weights(operands, saved, rows, None, start, None, META)
        centred_pool += tl.where(pool_weights > 0, pool_weights * (context - centre), 0.0)  # Padding may hold NaN.
    addresses = partial + slot.to(tl.int64) * (2 * WIDTH) + columns
    tl.store(addresses + POOLED_GRAD * WIDTH, tl.sum(pooled_grad, 0), columns < WIDTH)
    tl.store(addresses + CENTRED_POOL * WIDTH, tl.sum(centred_pool, 0), columns < WIDTH)


@triton.jit(do_not_specialize=["context_len", "query_len", "span"])
def coattention_pool_backward(
    operands: Operands,
    saved: Saved,
    grad_outputs: Outputs,
    partial: View,
    context_len: int,
    query_len: int,
    span: int,
    META: tl.constexpr,
) -> None:
    """Write the `pool_sums` of each span, [B * spans, J, 2D]. The work is divided as in `pool_context`."""
    WIDTH: tl.constexpr = META.width
    queries, part, columns = pooling_tile(operands, context_len, query_len, span, META)
    centre = _load_centre(saved.pooled, queries, columns, META)
    pooled_grad, centred_pool = zeros(META.queries, META.columns), zeros(META.queries, META.columns)
    weight_sums = zeros(META.queries)
    for start in range(part * span, tl.minimum(part * span + span, context_len), META.rows):
        rows = row_tile(operands.computed_mask, queries.sample, start, context_len, META.rows)
        held = hold_context(operands.scoring.context, rows, META)
        scores, weights = _recompute_weights(operands, saved, rows, queries, held, META)
        context = held[0] if META.held else load_context(operands, rows, columns, META)
        q2c_grad = _q2c_grad(grad_outputs, rows, columns, context, META).to(context.dtype)
        pooled_grad = matmul(tl.trans(weights.to(context.dtype)), q2c_grad, pooled_grad, META)

        pool_weights = _pool_weights(operands, saved, rows, queries, start, scores, META).to(context.dtype)
        is_pooled = row_tile(operands.context_mask, queries.sample, start, context_len, META.rows).kept
        centred = tl.where(is_pooled[:, None], context - centre, 0.0).to(context.dtype)  # Padding may hold NaN.
        centred_pool = matmul(tl.trans(pool_weights), centred, centred_pool, META)
        weight_sums += tl.sum(pool_weights.to(tl.float32), 0)

    # The rounded weights do not add up to exactly 1 over the spans. The saved pool makes up the difference.
    missing_weight = tl.where(part == 0, 1.0, 0.0) - weight_sums
    centred_pool += missing_weight[:, None] * (load(saved.pooled, queries, columns, WIDTH) - centre)
    own_rows = with_sample(queries, queries.sample * tl.cdiv(context_len, span) + part)
    store(partial, own_rows, columns, WIDTH, pooled_grad, POOLED_GRAD, 2)
    store(partial, own_rows, columns, WIDTH, centred_pool, CENTRED_POOL, 2)


@triton.jit(do_not_specialize=["context_len", "query_len"])
def mean_weight_grads(
    operands: Operands, saved: Saved, incoming: IncomingGrads, context_len: int, query_len: int, META: tl.constexpr
) -> None:
    """Write `incoming.row_means`, as a running mean over the query's tiles. A program takes one tile of rows."""
    sample, tile = split_index(tl.program_id(0), tl.cdiv(context_len, META.rows))
    rows = row_tile(operands.computed_mask, sample, tile * META.rows, context_len, META.rows)
    mean, total = zeros(META.rows), zeros(META.rows)
    for start in range(0, query_len, META.queries):
        queries = row_tile(operands.query_mask, sample, start, query_len, META.queries)
        _, weights = _recompute_weights(operands, saved, rows, queries, (), META)
        weight_grad, _centred = _weight_grads(operands, saved, incoming, rows, queries, META)
        earlier_mean, earlier_total = mean, total
        total += tl.sum(weights, 1)
        for _round in tl.static_range(2):  # The second round corrects the rounding error of the first.
            excess = earlier_total * (earlier_mean - mean) + tl.sum(weights * (weight_grad - mean[:, None]), 1)
            mean += excess * reciprocal_or_zero(total)
    store_per_row(incoming.row_means, rows, mean)


@triton.jit
def _context_value_grad(
    operands: Operands,
    saved: Saved,
    incoming: IncomingGrads,
    rows: Rows,
    queries: Rows,
    columns: tl.tensor,
    weights: tl.tensor,
    pool_weights: tl.tensor,
    first_tile: tl.tensor,
    META: tl.constexpr,
) -> tl.tensor:
    """One query tile's contribution to the context's gradient, leaving out the path through the scores."""
    WIDTH: tl.constexpr = META.width
    row_terms = zeros(META.rows, META.columns)  # These are not sums over the query, so only its first tile adds them.
    if META.coattention:
        context_grad = matmul(
            pool_weights,
            load(incoming.pool_sums, queries, columns, WIDTH, POOLED_GRAD, 2).to(pool_weights.dtype),
            None,
            META,
        )
    else:
        context_grad = row_terms
        row_terms = pool_weights * _load_pool(incoming.pool_sums, rows, columns, WIDTH, POOLED_GRAD)
    if META.concat:
        row_terms += load(incoming.outputs.c2q, rows, columns, WIDTH, 0, 4)
        c2q = matmul(weights, load_input(operands.query, queries, columns, META), None, META)
        context_grad += c2q * load(incoming.outputs.c2q, rows, columns, WIDTH, 2, 4)
        q2c_product_grad = load(incoming.outputs.q2c, rows, columns, WIDTH, 3, 4)
        if META.coattention:
            context_grad += matmul(weights, load(saved.pooled, queries, columns, WIDTH), None, META) * q2c_product_grad
        else:
            row_terms += _load_pool(saved.pooled, rows, columns, WIDTH) * q2c_product_grad
    return context_grad + tl.where(first_tile, row_terms, 0.0)


@triton.jit
def _add_to_rows(
    view: View, rows: Rows, columns: tl.tensor, WIDTH: tl.constexpr, grad: tl.tensor, has_earlier: tl.tensor
) -> None:
    accumulate(view, rows, columns, WIDTH, tl.where(rows.kept[:, None], grad, 0.0), has_earlier)


@triton.jit(do_not_specialize=["context_len", "query_len", "span"])
def attend_backward(
    operands: Operands,
    saved: Saved,
    incoming: IncomingGrads,
    raw_query: RawQuery,
    grads: Grads,
    context_len: int,
    query_len: int,
    span: int,
    META: tl.constexpr,
) -> None:
    """Each program takes `span` context rows of one sample through all tiles of the query.

    No other program adds to the gradients of those rows, or to this program's partial sums for the query.
    """
    WIDTH: tl.constexpr = META.width
    dtype: tl.constexpr = operands.scoring.keys.dtype.element_ty
    sample, part = split_index(tl.program_id(0), tl.cdiv(context_len, span))
    span_rows = META.rows if META.one_tile else tl.minimum(span, context_len - part * span)
    for query_start in tl.range(0, 1 if META.one_tile else query_len, META.queries, num_stages=1, disable_licm=True):
        queries = row_tile(operands.query_mask, sample, query_start, query_len, META.queries)
        for row_offset in tl.range(0, span_rows, META.rows, num_stages=1, disable_licm=True):
            start = part * span + row_offset
            rows = row_tile(operands.computed_mask, sample, start, context_len, META.rows)
            scores, weights = _recompute_weights(operands, saved, rows, queries, (), META)
            pool_weights = _pool_weights(operands, saved, rows, queries, start, scores, META)
            weight_grad, pool_weights_grad = _weight_grads(operands, saved, incoming, rows, queries, META)

            if META.one_tile:
                weights *= reciprocal_or_zero(tl.sum(weights, 1))[:, None]
                weight_grad -= tl.sum(weights * weight_grad, 1)[:, None]
                mean = tl.sum(weights * weight_grad, 1)  # what rounding left of the mean
            else:
                mean = load_per_row(incoming.row_means, rows)
            through_pool = pool_weights * pool_weights_grad
            if META.coattention:
                pool_weights = pool_weights.to(dtype)
            else:
                is_argmax = queries.positions[None, :] == load_per_row(saved.argmax, rows)[:, None]
                through_pool = tl.where(is_argmax, through_pool, 0.0)
            score_grad = weights * (weight_grad - mean[:, None]) + through_pool
            add_term_grads(grads.keys, queries, score_grad, row_offset > 0)
            row_sums = tl.sum(score_grad, 1)
            score_grad, weights = score_grad.to(dtype), weights.to(dtype)

            # A single loop would hold the tiles above both plain and transposed, and spill registers.
            for first_column in range(0, WIDTH, META.columns):
                columns = first_column + tl.arange(0, META.columns)
                scored = load_input(operands.scoring.context, rows, columns, META)
                add_key_grads(grads.keys, queries, columns, scored, score_grad, row_offset > 0, META)
                context = scored if operands.context is None else load_input(operands.context, rows, columns, META)
                c2q_grad = _c2q_grad(incoming.outputs, rows, columns, context, META)
                query_grad = matmul(tl.trans(weights), c2q_grad, None, META)
                accumulate(grads.query, partial_rows(queries), columns, WIDTH, query_grad, row_offset > 0)
            for first_column in range(0, WIDTH, META.columns):
                columns = first_column + tl.arange(0, META.columns)
                grad = _context_value_grad(
                    operands, saved, incoming, rows, queries, columns, weights, pool_weights, query_start == 0, META
                )
                if grads.context is not None:
                    _add_to_rows(grads.context, rows, columns, WIDTH, grad, query_start > 0)
                    grad = tl.zeros_like(grad)
                grad += scored_context_grad(raw_query, queries, columns, score_grad, row_sums, META)
                _add_to_rows(grads.scored_context, rows, columns, WIDTH, grad, query_start > 0)
            tl.debug_barrier()
