"""Bi-attention's forward pass.

    weights = softmax of the scores over the query        c2q = weights @ query
    "max":          pooled [1,D] = softmax over the context of each row's best score, @ context;   q2c = pooled
    "coattention":  pooled [J,D] = (softmax of the scores over the context).T @ context;   q2c = weights @ pooled

Pooling needs the whole context, so it is done in parts, which `merge_pools` joins. "max" runs `attend`, which
also pools its own tile, then `merge_pools`, which also writes q2c. "coattention" runs `pool_context`,
`merge_pools` and `attend`. Scores never leave the registers.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastmc._kernels.softmax import LOWEST, Normaliser, advance, normalised, reciprocal, store_normaliser
from fastmc._kernels.tiles import (
    Rows,
    View,
    load,
    load_entries,
    product,
    row_start,
    select,
    split_index,
    store,
    store_entries,
    zeros,
)
from fastmc._kernels.trilinear_similarity import Scoring, hold, load_input, score_tile, store_pairs

PARTS = tl.constexpr(16)  # partial pools in a tile


class Operands(NamedTuple):
    scoring: Scoring
    context: View | None  # None if it is also the scored one
    query: View
    context_mask: Any
    computed_mask: Any  # the context rows that get a result: `context_mask` with zero_padding, else None
    query_mask: Any


class Outputs(NamedTuple):
    """The outputs or their gradients. With `concat`, both views are the same [B,T,4D]."""

    c2q: View
    q2c: View
    weights: Any  # [B,T,J] or None


class Saved(NamedTuple):
    """What backward needs. P is 1 for "max" and J for "coattention"."""

    by_row: Normaliser | None  # [B,T]
    best: Any  # int32 [B,T]: the first position of each row's maximum, for "max"
    by_pool: Normaliser | None  # [B,P]
    pooled: View | None  # [B,P,D]; float32 for "max"


class PartialPools(NamedTuple):
    """Float32 sums over parts of the context, each relative to its own maximum."""

    maxima: Any  # [B,P,parts]
    totals: Any  # [B,P,parts]
    sums: Any  # [B,P,parts,D]


class Attention(NamedTuple):
    """What a tile of context rows attends to."""

    rows: Rows
    queries: Rows  # the first tile
    by_row: Normaliser
    weights: Any  # [rows, queries]
    pooled: Any  # [rows], for "max": whether a row is pooled,
    pool_weights: Any  # and its unnormalised weight


@triton.jit
def load_context(operands: Operands, rows: Rows, columns: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    return load_input(operands.scoring.context if operands.context is None else operands.context, rows, columns, PLAN)


@triton.jit
def row_weights(scores: tl.tensor, by_row: Normaliser, rows: Rows, queries: Rows) -> tl.tensor:
    return normalised(
        scores, by_row.row_max[:, None], by_row.scale[:, None], rows.kept[:, None] & queries.kept[None, :]
    )


@triton.jit
def _scan_row(
    scores: tl.tensor, queries: Rows, row_max: tl.tensor, total: tl.tensor, best: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Take one more tile into each row's maximum, total and first position of the maximum."""
    higher, decay, weights = advance(row_max, scores, queries.kept[None, :], 1)
    at_max = queries.kept[None, :] & (scores == higher[:, None])
    first = tl.min(tl.where(at_max, queries.positions[None, :], queries.length), 1)
    return higher, total * decay + tl.sum(weights, 1), tl.where(higher > row_max, first, best)


@triton.jit
def _write_q2c(
    q2c_view: View, rows: Rows, columns: tl.tensor, context: tl.tensor, q2c: tl.tensor, PLAN: tl.constexpr
) -> None:
    q2c = tl.where(rows.kept[:, None], q2c, 0.0)
    if PLAN.concat:
        store(q2c_view, rows, columns, PLAN.width, context * q2c, 3, 4)
    else:
        store(q2c_view, rows, columns, PLAN.width, q2c)


@triton.jit
def _attend_columns(
    operands: Operands,
    outputs: Outputs,
    saved: Saved,
    partial: PartialPools,
    tile: Attention,
    first: tl.tensor,
    context: tl.tensor,
    PLAN: tl.constexpr,
) -> None:
    """Write one tile of columns. Query tiles after the first are scored again."""
    WIDTH: tl.constexpr = PLAN.width
    rows, queries, columns = tile.rows, tile.queries, first + tl.arange(0, PLAN.columns)
    c2q = product(tile.weights, load_input(operands.query, queries, columns, PLAN), None, PLAN)
    if PLAN.coattention:
        q2c = product(tile.weights, load(saved.pooled, queries, columns, WIDTH), None, PLAN)
    if not PLAN.one_tile:
        for start in range(PLAN.queries, queries.length, PLAN.queries):
            later = select(operands.query_mask, rows.sample, start, queries.length, PLAN.queries)
            weights = row_weights(score_tile(operands.scoring, rows, later, (), PLAN), tile.by_row, rows, later)
            c2q = product(weights, load_input(operands.query, later, columns, PLAN), c2q, PLAN)
            if PLAN.coattention:
                q2c = product(weights, load(saved.pooled, later, columns, WIDTH), q2c, PLAN)
            if outputs.weights is not None:  # noqa: SIM102 (this test is made at compile time)
                if first == 0:
                    store_pairs(outputs.weights, rows, later, weights)

    c2q = tl.where(rows.kept[:, None], c2q, 0.0).to(context.dtype)
    if PLAN.concat:
        store(outputs.c2q, rows, columns, WIDTH, context, 0, 4)
        store(outputs.c2q, rows, columns, WIDTH, c2q, 1, 4)
        store(outputs.c2q, rows, columns, WIDTH, context * c2q, 2, 4)
    else:
        store(outputs.c2q, rows, columns, WIDTH, c2q)
    if PLAN.coattention:
        _write_q2c(outputs.q2c, rows, columns, context, q2c.to(context.dtype), PLAN)
    else:
        sums = tl.sum(tl.where(tile.pooled[:, None], context, 0.0) * tile.pool_weights[:, None], 0)
        tl.store(partial.sums + tl.program_id(0).to(tl.int64) * WIDTH + columns, sums, columns < WIDTH)


@triton.jit(do_not_specialize=["context_len", "query_len"])
def attend(
    operands: Operands,
    outputs: Outputs,
    saved: Saved,
    partial: PartialPools,
    context_len: int,
    query_len: int,
    PLAN: tl.constexpr,
) -> None:
    """One program for each tile of context rows."""
    sample, tile = split_index(tl.program_id(0), tl.cdiv(context_len, PLAN.rows))
    rows = select(operands.computed_mask, sample, tile * PLAN.rows, context_len, PLAN.rows)
    queries = select(operands.query_mask, sample, 0, query_len, PLAN.queries)

    held = hold(operands.scoring.context, rows, PLAN)
    scores = score_tile(operands.scoring, rows, queries, held, PLAN)
    total = zeros(PLAN.rows)
    row_max, total, best = _scan_row(scores, queries, total + LOWEST, total, total.to(tl.int32))
    if not PLAN.one_tile:
        for start in range(PLAN.queries, query_len, PLAN.queries):
            later = select(operands.query_mask, sample, start, query_len, PLAN.queries)
            row_max, total, best = _scan_row(
                score_tile(operands.scoring, rows, later, (), PLAN), later, row_max, total, best
            )
    by_row = Normaliser(tl.where(total == total, row_max, total), reciprocal(total))  # a NaN score is the maximum
    weights = row_weights(scores, by_row, rows, queries).to(outputs.c2q.data.dtype.element_ty)
    if outputs.weights is not None:
        store_pairs(outputs.weights, rows, queries, weights)
    if saved.by_row is not None:
        store_normaliser(saved.by_row, rows, by_row.row_max, by_row.scale)
    if saved.best is not None:
        store_entries(saved.best, rows, best)

    pooled, pool_weights = rows.kept, total  # stand-ins
    if not PLAN.coattention:
        pooled = select(operands.context_mask, sample, tile * PLAN.rows, context_len, PLAN.rows).kept
        tile_max, _, pool_weights = advance(tl.full((), LOWEST, tl.float32), by_row.row_max, pooled & (total != 0), 0)
        tl.store(partial.maxima + tl.program_id(0), tile_max)
        tl.store(partial.totals + tl.program_id(0), tl.sum(pool_weights, 0))

    attention = Attention(rows, queries, by_row, weights, pooled, pool_weights)
    if PLAN.held:
        for index in tl.static_range(tl.constexpr(PLAN.held)):
            _attend_columns(operands, outputs, saved, partial, attention, index * PLAN.columns, held[index], PLAN)
    else:
        for first in range(0, PLAN.width, PLAN.columns):
            context = load_context(operands, rows, first + tl.arange(0, PLAN.columns), PLAN)
            _attend_columns(operands, outputs, saved, partial, attention, first, context, PLAN)


@triton.jit
def pooling_place(
    operands: Operands, context_len: int, query_len: int, span: int, PLAN: tl.constexpr
) -> tuple[Rows, tl.tensor, tl.tensor]:
    """The query tile, span and columns of a program that sums over the context."""
    rest, chunk = split_index(tl.program_id(0), tl.cdiv(PLAN.width, PLAN.columns))
    rest, query_tile = split_index(rest, tl.cdiv(query_len, PLAN.queries))
    sample, part = split_index(rest, tl.cdiv(context_len, span))
    queries = select(operands.query_mask, sample, query_tile * PLAN.queries, query_len, PLAN.queries)
    return queries, part, chunk * PLAN.columns + tl.arange(0, PLAN.columns)


@triton.jit(do_not_specialize=["context_len", "query_len", "span"])
def pool_context(
    operands: Operands, partial: PartialPools, context_len: int, query_len: int, span: int, PLAN: tl.constexpr
) -> None:
    """Coattention's pools over one span of the context, by online softmax."""
    queries, part, columns = pooling_place(operands, context_len, query_len, span, PLAN)
    total = zeros(PLAN.queries)
    row_max = total + LOWEST
    sums = zeros(PLAN.queries, PLAN.columns)
    for start in range(part * span, tl.minimum(part * span + span, context_len), PLAN.rows):
        rows = select(operands.context_mask, queries.sample, start, context_len, PLAN.rows)
        held = hold(operands.scoring.context, rows, PLAN)
        scores = score_tile(operands.scoring, rows, queries, held, PLAN)
        row_max, decay, weights = advance(row_max, scores, rows.kept[:, None], 0)
        total = total * decay + tl.sum(weights, 0)
        context = held[0] if PLAN.held else load_context(operands, rows, columns, PLAN)
        sums = product(tl.trans(weights.to(context.dtype)), context, sums * decay[:, None], PLAN)

    slots = (queries.sample * query_len + queries.positions) * tl.cdiv(context_len, span) + part
    exists = queries.positions < query_len
    tl.store(
        partial.sums + slots[:, None] * PLAN.width + columns[None, :],
        sums,
        exists[:, None] & (columns < PLAN.width)[None, :],
    )
    if tl.min(columns, 0) == 0:
        tl.store(partial.maxima + slots, row_max, exists)
        tl.store(partial.totals + slots, total, exists)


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
    PLAN: tl.constexpr,
) -> None:
    """One program for each pool, span and tile of columns. Coattention has one span, and no rows to write."""
    WIDTH: tl.constexpr = PLAN.width
    rest, chunk = split_index(tl.program_id(0), tl.cdiv(WIDTH, PLAN.columns))
    pool, part = split_index(rest, tl.cdiv(context_len, span))
    columns = chunk * PLAN.columns + tl.arange(0, PLAN.columns)

    row_max, total, sums = tl.full((), LOWEST, tl.float32), 0.0, zeros(PLAN.columns)
    for start in range(0, parts, PARTS):
        some = select(None, pool, start, parts, PARTS)
        row_max, decay, weights = advance(row_max, load_entries(partial.maxima, some), some.kept, 0)
        total = total * decay + tl.sum(weights * load_entries(partial.totals, some), 0)
        addresses = partial.sums + (some.sample * parts + some.positions)[:, None] * WIDTH + columns[None, :]
        more = tl.load(addresses, some.kept[:, None] & (columns < WIDTH)[None, :], other=0.0)
        sums = sums * decay + tl.sum(weights[:, None] * more, 0)
    scale = reciprocal(total)
    pooled = sums * scale

    sample, slot = split_index(pool, pool_count)
    if saved.pooled is not None:
        tl.store(row_start(saved.pooled, sample, slot, WIDTH) + columns, pooled, (columns < WIDTH) & (part == 0))
    if saved.by_pool is not None:
        tl.store(saved.by_pool.row_max + pool, row_max, (part == 0) & (chunk == 0))
        tl.store(saved.by_pool.scale + pool, scale, (part == 0) & (chunk == 0))
    if not PLAN.coattention:
        for start in range(part * span, tl.minimum(part * span + span, context_len), PLAN.rows):
            rows = select(operands.computed_mask, sample, start, context_len, PLAN.rows)
            context = load_context(operands, rows, columns, PLAN) if PLAN.concat else 1.0
            _write_q2c(q2c, rows, columns, context, pooled[None, :], PLAN)
