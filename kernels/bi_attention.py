"""Bi-attention's forward pass, on the scores of `trilinear_similarity.py`.

    weights = softmax of the scores over the query        c2q = weights @ query
    "max":          pooled [1,D] = softmax over the context of each row's largest score, @ context;   q2c = pooled
    "coattention":  pooled [J,D] = (softmax of the scores over the context).T @ context;   q2c = weights @ pooled

A pool is one row of `pooled`: a softmax-weighted average of the context. It needs the whole context, so programs
compute partial pools over their own rows, and `merge_pools` combines those as an online softmax does.

- "max" runs `attend`, which also pools its own tile, and then `merge_pools`, which also writes q2c.
- "coattention" runs `pool_context`, `merge_pools` and then `attend`.

The scores stay in registers, and are never written to memory.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastmc._kernels.softmax import (
    LOWEST,
    SoftmaxStats,
    online_softmax_step,
    reciprocal_or_zero,
    softmax_weights,
    store_stats,
)
from fastmc._kernels.tiles import (
    Rows,
    View,
    load,
    load_per_row,
    matmul,
    row_start,
    row_tile,
    split_index,
    store,
    store_per_row,
    zeros,
)
from fastmc._kernels.trilinear_similarity import Scoring, hold_context, load_input, score_tile, store_pairs

PARTS = tl.constexpr(16)  # partial pools that `merge_pools` loads at once


class Operands(NamedTuple):
    scoring: Scoring
    context: View | None  # the context as values; None if that is `scoring.context` too
    query: View  # the query as values
    context_mask: Any
    computed_mask: Any  # the context rows that get a result: `context_mask` with zero_padding, else None
    query_mask: Any


class Outputs(NamedTuple):
    """The outputs or their gradients. With `concat`, both views are the same [B,T,4D]."""

    c2q: View
    q2c: View
    weights: Any  # [B,T,J] or None


class Saved(NamedTuple):
    """What forward saves for backward. P is the number of pools: 1 for "max" and J for "coattention"."""

    row_stats: SoftmaxStats | None  # [B,T], of the softmax over the query
    argmax: Any  # int32 [B,T]: the first position of each row's maximum, for "max"
    pool_stats: SoftmaxStats | None  # [B,P], of the softmax over the context
    pooled: View | None  # [B,P,D]; float32 for "max"


class PartialPools(NamedTuple):
    """Online-softmax state for each part of the context, in float32. The sums are relative to that part's maximum."""

    maxima: Any  # [B,P,parts]
    totals: Any  # [B,P,parts]: sums of the exponentials
    sums: Any  # [B,P,parts,D]: weighted sums of the context


class AttentionTile(NamedTuple):
    """The softmax results for one tile of context rows, which every tile of output columns uses."""

    rows: Rows
    queries: Rows  # the first tile of the query
    row_stats: SoftmaxStats
    weights: Any  # [rows, queries]
    is_pooled: Any  # bool [rows], for "max": whether the row enters the pool
    pool_weights: Any  # [rows], for "max": the row's unnormalised weight in the pool


@triton.jit
def load_context(operands: Operands, rows: Rows, columns: tl.tensor, META: tl.constexpr) -> tl.tensor:
    """Load a tile of the context as values, which may differ from the context that is scored."""
    return load_input(operands.scoring.context if operands.context is None else operands.context, rows, columns, META)


@triton.jit
def row_weights(scores: tl.tensor, row_stats: SoftmaxStats, rows: Rows, queries: Rows) -> tl.tensor:
    """The c2q weights [rows, queries], which are 0 wherever the row or the query is not kept."""
    return softmax_weights(
        scores, row_stats.row_max[:, None], row_stats.scale[:, None], rows.kept[:, None] & queries.kept[None, :]
    )


@triton.jit
def _update_row_stats(
    scores: tl.tensor, queries: Rows, row_max: tl.tensor, row_sum: tl.tensor, argmax: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Take one more tile of queries into each row's maximum, sum of exponentials and first argmax."""
    new_max, rescale, weights = online_softmax_step(row_max, scores, queries.kept[None, :], 1)
    at_max = queries.kept[None, :] & (scores == new_max[:, None])
    first_at_max = tl.min(tl.where(at_max, queries.positions[None, :], queries.length), 1)
    return new_max, row_sum * rescale + tl.sum(weights, 1), tl.where(new_max > row_max, first_at_max, argmax)


@triton.jit
def _write_q2c(
    q2c_view: View, rows: Rows, columns: tl.tensor, context: tl.tensor, q2c: tl.tensor, META: tl.constexpr
) -> None:
    q2c = tl.where(rows.kept[:, None], q2c, 0.0)
    if META.concat:
        store(q2c_view, rows, columns, META.width, context * q2c, 3, 4)
    else:
        store(q2c_view, rows, columns, META.width, q2c)


@triton.jit
def _attend_columns(
    operands: Operands,
    outputs: Outputs,
    saved: Saved,
    partial: PartialPools,
    tile: AttentionTile,
    first_column: tl.tensor,
    context: tl.tensor,
    META: tl.constexpr,
) -> None:
    """Write one tile of output columns, and for "max" the same columns of the partial pool.

    Only the first query tile's weights are in registers, so the scores of later tiles are recomputed.
    """
    WIDTH: tl.constexpr = META.width
    rows, queries, columns = tile.rows, tile.queries, first_column + tl.arange(0, META.columns)
    c2q = matmul(tile.weights, load_input(operands.query, queries, columns, META), None, META)
    if META.coattention:
        q2c = matmul(tile.weights, load(saved.pooled, queries, columns, WIDTH), None, META)
    if not META.one_tile:
        for start in range(META.queries, queries.length, META.queries):
            later_queries = row_tile(operands.query_mask, rows.sample, start, queries.length, META.queries)
            weights = row_weights(
                score_tile(operands.scoring, rows, later_queries, (), META), tile.row_stats, rows, later_queries
            )
            c2q = matmul(weights, load_input(operands.query, later_queries, columns, META), c2q, META)
            if META.coattention:
                q2c = matmul(weights, load(saved.pooled, later_queries, columns, WIDTH), q2c, META)
            if outputs.weights is not None:  # noqa: SIM102 (this test is made at compile time)
                if first_column == 0:
                    store_pairs(outputs.weights, rows, later_queries, weights)

    c2q = tl.where(rows.kept[:, None], c2q, 0.0).to(context.dtype)
    if META.concat:
        store(outputs.c2q, rows, columns, WIDTH, context, 0, 4)
        store(outputs.c2q, rows, columns, WIDTH, c2q, 1, 4)
        store(outputs.c2q, rows, columns, WIDTH, context * c2q, 2, 4)
    else:
        store(outputs.c2q, rows, columns, WIDTH, c2q)
    if META.coattention:
        _write_q2c(outputs.q2c, rows, columns, context, q2c.to(context.dtype), META)
    else:
        sums = tl.sum(tl.where(tile.is_pooled[:, None], context, 0.0) * tile.pool_weights[:, None], 0)
        tl.store(partial.sums + tl.program_id(0).to(tl.int64) * WIDTH + columns, sums, columns < WIDTH)


@triton.jit(do_not_specialize=["context_len", "query_len"])
def attend(
    operands: Operands,
    outputs: Outputs,
    saved: Saved,
    partial: PartialPools,
    context_len: int,
    query_len: int,
    META: tl.constexpr,
) -> None:
    """Each program takes one tile of context rows through the scores, the softmax and the outputs."""
    sample, tile = split_index(tl.program_id(0), tl.cdiv(context_len, META.rows))
    rows = row_tile(operands.computed_mask, sample, tile * META.rows, context_len, META.rows)
    queries = row_tile(operands.query_mask, sample, 0, query_len, META.queries)

    held = hold_context(operands.scoring.context, rows, META)
    scores = score_tile(operands.scoring, rows, queries, held, META)
    row_sum = zeros(META.rows)
    row_max, row_sum, argmax = _update_row_stats(scores, queries, row_sum + LOWEST, row_sum, row_sum.to(tl.int32))
    if not META.one_tile:
        for start in range(META.queries, query_len, META.queries):
            later_queries = row_tile(operands.query_mask, sample, start, query_len, META.queries)
            row_max, row_sum, argmax = _update_row_stats(
                score_tile(operands.scoring, rows, later_queries, (), META), later_queries, row_max, row_sum, argmax
            )
    # The maximum ignores a NaN score but the sum does not, so a NaN sum replaces the maximum and reaches the pool.
    row_stats = SoftmaxStats(tl.where(row_sum == row_sum, row_max, row_sum), reciprocal_or_zero(row_sum))
    weights = row_weights(scores, row_stats, rows, queries).to(outputs.c2q.data.dtype.element_ty)
    if outputs.weights is not None:
        store_pairs(outputs.weights, rows, queries, weights)
    if saved.row_stats is not None:
        store_stats(saved.row_stats, rows, row_stats.row_max, row_stats.scale)
    if saved.argmax is not None:
        store_per_row(saved.argmax, rows, argmax)

    is_pooled, pool_weights = rows.kept, row_sum  # placeholders, which coattention never reads
    if not META.coattention:
        is_pooled = row_tile(operands.context_mask, sample, tile * META.rows, context_len, META.rows).kept
        tile_max, _, pool_weights = online_softmax_step(
            tl.full((), LOWEST, tl.float32), row_stats.row_max, is_pooled & (row_sum != 0), 0
        )
        tl.store(partial.maxima + tl.program_id(0), tile_max)
        tl.store(partial.totals + tl.program_id(0), tl.sum(pool_weights, 0))

    attention = AttentionTile(rows, queries, row_stats, weights, is_pooled, pool_weights)
    if META.held:
        for index in tl.static_range(tl.constexpr(META.held)):
            _attend_columns(operands, outputs, saved, partial, attention, index * META.columns, held[index], META)
    else:
        for first_column in range(0, META.width, META.columns):
            context = load_context(operands, rows, first_column + tl.arange(0, META.columns), META)
            _attend_columns(operands, outputs, saved, partial, attention, first_column, context, META)


@triton.jit
def pooling_tile(
    operands: Operands, context_len: int, query_len: int, span: int, META: tl.constexpr
) -> tuple[Rows, tl.tensor, tl.tensor]:
    """This program's query tile, span index and columns, in a kernel that sums over a span of context rows."""
    rest, column_block = split_index(tl.program_id(0), tl.cdiv(META.width, META.columns))
    rest, query_tile = split_index(rest, tl.cdiv(query_len, META.queries))
    sample, part = split_index(rest, tl.cdiv(context_len, span))
    queries = row_tile(operands.query_mask, sample, query_tile * META.queries, query_len, META.queries)
    return queries, part, column_block * META.columns + tl.arange(0, META.columns)


@triton.jit(do_not_specialize=["context_len", "query_len", "span"])
def pool_context(
    operands: Operands, partial: PartialPools, context_len: int, query_len: int, span: int, META: tl.constexpr
) -> None:
    """Compute coattention's partial pools over one span of the context, with an online softmax."""
    queries, part, columns = pooling_tile(operands, context_len, query_len, span, META)
    row_sum = zeros(META.queries)
    row_max = row_sum + LOWEST
    sums = zeros(META.queries, META.columns)
    for start in range(part * span, tl.minimum(part * span + span, context_len), META.rows):
        rows = row_tile(operands.context_mask, queries.sample, start, context_len, META.rows)
        held = hold_context(operands.scoring.context, rows, META)
        scores = score_tile(operands.scoring, rows, queries, held, META)
        row_max, rescale, weights = online_softmax_step(row_max, scores, rows.kept[:, None], 0)
        row_sum = row_sum * rescale + tl.sum(weights, 0)
        context = held[0] if META.held else load_context(operands, rows, columns, META)
        sums = matmul(tl.trans(weights.to(context.dtype)), context, sums * rescale[:, None], META)

    slots = (queries.sample * query_len + queries.positions) * tl.cdiv(context_len, span) + part
    exists = queries.positions < query_len
    tl.store(
        partial.sums + slots[:, None] * META.width + columns[None, :],
        sums,
        exists[:, None] & (columns < META.width)[None, :],
    )
    if tl.min(columns, 0) == 0:
        tl.store(partial.maxima + slots, row_max, exists)
        tl.store(partial.totals + slots, row_sum, exists)


@triton.jit(do_not_specialize=["context_len", "pool_count", "parts", "span"])
def merge_pools(
    operands: Operands,
    q2c: View,
    saved: Saved,
    partial: PartialPools,
    context_len: int,
    pool_count: int,
    parts: int,
    span: int,
    META: tl.constexpr,
) -> None:
    """Combine the partial pools. A program takes one pool, one tile of columns and one span of context rows.

    For "max" it also writes q2c for those rows. Coattention writes q2c in `attend`, and launches this with a single
    span.
    """
    WIDTH: tl.constexpr = META.width
    rest, column_block = split_index(tl.program_id(0), tl.cdiv(WIDTH, META.columns))
    pool, part = split_index(rest, tl.cdiv(context_len, span))
    columns = column_block * META.columns + tl.arange(0, META.columns)

    row_max, row_sum, sums = tl.full((), LOWEST, tl.float32), 0.0, zeros(META.columns)
    for start in range(0, parts, PARTS):
        part_rows = row_tile(None, pool, start, parts, PARTS)
        row_max, rescale, weights = online_softmax_step(
            row_max, load_per_row(partial.maxima, part_rows), part_rows.kept, 0
        )
        row_sum = row_sum * rescale + tl.sum(weights * load_per_row(partial.totals, part_rows), 0)
        addresses = partial.sums + (part_rows.sample * parts + part_rows.positions)[:, None] * WIDTH + columns[None, :]
        part_sums = tl.load(addresses, part_rows.kept[:, None] & (columns < WIDTH)[None, :], other=0.0)
        sums = sums * rescale + tl.sum(weights[:, None] * part_sums, 0)
    scale = reciprocal_or_zero(row_sum)
    pooled = sums * scale

    sample, slot = split_index(pool, pool_count)
    if saved.pooled is not None:
        tl.store(row_start(saved.pooled, sample, slot, WIDTH) + columns, pooled, (columns < WIDTH) & (part == 0))
    if saved.pool_stats is not None:
        tl.store(saved.pool_stats.row_max + pool, row_max, (part == 0) & (column_block == 0))
        tl.store(saved.pool_stats.scale + pool, scale, (part == 0) & (column_block == 0))
    if not META.coattention:
        for start in range(part * span, tl.minimum(part * span + span, context_len), META.rows):
            rows = row_tile(operands.computed_mask, sample, start, context_len, META.rows)
            context = load_context(operands, rows, columns, META) if META.concat else 1.0
            _write_q2c(q2c, rows, columns, context, pooled[None, :], META)
