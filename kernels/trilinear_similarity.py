"""The trilinear similarity, whose kernels and tiles bi-attention uses too.

    key[j] = query[j] * w_product + w_context        term[j] = query[j] . w_query
    score[t,j] = context[t] . key[j] + term[j]

With g for the scores' gradient:

    d context[t] = sum_j g[t,j] key[j]        d key[j] = sum_t g[t,j] context[t]        d term[j] = sum_t g[t,j]
    d query[j] = d key[j] * w_product + d term[j] * w_query
    d w_context = sum_j d key[j]     d w_query = sum_j d term[j] query[j]     d w_product = sum_j d key[j] * query[j]

`make_keys` does the query's share once, so that each program of `similarity_forward` takes a tile of scores as a
plain product. In backward a program takes a span of context rows, and leaves its own partial gradients of the keys
and terms. `keys_backward` adds those up for the query, and `sum_parts` adds up the samples' shares of the weight's.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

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

KEY_GROUP = tl.constexpr(32)  # keys are padded to a multiple of this, so that their rows are aligned


class Plan(NamedTuple):
    """What a similarity or bi-attention kernel is compiled for."""

    width: int  # D
    dtype: str  # the call's. Under autocast the inputs may be float32, and are rounded to this as they are loaded.
    precision: str
    rows: int  # context rows in a tile
    queries: int  # query rows in a tile
    depth: int  # columns in a step of a sum over the width
    columns: int  # columns in a tile of a result
    held: int = 0  # tiles of `depth` columns that stay in registers after scoring: all of them, or none
    one_tile: bool = False  # the whole query fits one tile
    # With 2, a second block of keys holds what rounding took from the first. Half-precision keys alone
    # could change which score is the largest, and so reroute a whole gradient.
    key_blocks: int = 1
    coattention: bool = False
    concat: bool = False


class Scoring(NamedTuple):
    context: View  # [B,T,D]
    keys: Any  # [B, key_blocks * D, padded J], in the call's dtype
    terms: Any  # float32 [B,J]


class RawQuery(NamedTuple):
    """What keys are made of."""

    query: View  # [B,J,D]
    weight: Any  # [3D]


class KeyGrads(NamedTuple):
    """Float32 partial sums. A program takes one span of a sample's rows, and has one index of the first axis."""

    keys: View  # [B * spans, J, D]
    terms: Any  # [B * spans, J]


@triton.jit
def load_input(view: View, rows: Rows, columns: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """A tile of the context or the query, in the call's dtype."""
    tile = load(view, rows, columns, PLAN.width)
    if PLAN.dtype == "bfloat16":
        tile = tile.to(tl.bfloat16)
    elif PLAN.dtype == "float16":
        tile = tile.to(tl.float16)
    return tile


@triton.jit
def _key_rows(keys: tl.tensor, queries: Rows, columns: tl.tensor, block: tl.constexpr, PLAN: tl.constexpr) -> tl.tensor:
    padded_len = (queries.length // KEY_GROUP + 1) * KEY_GROUP
    return keys + ((queries.sample * PLAN.key_blocks + block) * PLAN.width + columns) * padded_len


@triton.jit(do_not_specialize=["query_len"])
def make_keys(
    source: RawQuery, mask: tl.tensor, keys: tl.tensor, terms: tl.tensor, query_len: int, PLAN: tl.constexpr
) -> None:
    """One program for each KEY_GROUP queries. Padding counts as zeros."""
    WIDTH: tl.constexpr = PLAN.width
    sample, group = split_index(tl.program_id(0), query_len // KEY_GROUP + 1)
    queries = select(mask, sample, group * KEY_GROUP, query_len, KEY_GROUP)
    products = zeros(KEY_GROUP, PLAN.columns)
    for first in range(0, WIDTH, PLAN.columns):
        columns = first + tl.arange(0, PLAN.columns)
        query = load_input(source.query, queries, columns, PLAN)
        products += query * load_vector(source.weight + WIDTH, columns, WIDTH)
        key = query * load_vector(source.weight + 2 * WIDTH, columns, WIDTH)
        key += load_vector(source.weight, columns, WIDTH)
        for block in tl.static_range(tl.constexpr(PLAN.key_blocks)):
            rounded = key.to(query.dtype)
            addresses = _key_rows(keys, queries, columns, block, PLAN)[None, :] + queries.positions[:, None]
            tl.store(addresses, rounded, (columns < WIDTH)[None, :])
            key -= rounded
    store_entries(terms, queries, tl.sum(products, 1))


@triton.jit
def hold(context: View, rows: Rows, PLAN: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Tiles of the rows, to be read once and kept in registers."""
    held = ()
    for index in tl.static_range(tl.constexpr(PLAN.held)):
        held += (load_input(context, rows, index * PLAN.depth + tl.arange(0, PLAN.depth), PLAN),)
    return held


@triton.jit
def _load_keys(keys: tl.tensor, queries: Rows, first: tl.tensor, PLAN: tl.constexpr) -> tuple[tl.tensor, ...]:
    """[depth, queries] of each block."""
    columns, tiles = first + tl.arange(0, PLAN.depth), ()
    for block in tl.static_range(tl.constexpr(PLAN.key_blocks)):
        addresses = _key_rows(keys, queries, columns, block, PLAN)[:, None] + queries.positions[None, :]
        tiles += (tl.load(addresses, (columns < PLAN.width)[:, None], other=0.0),)
    return tiles


@triton.jit
def score_tile(scoring: Scoring, rows: Rows, queries: Rows, held: tl.tuple, PLAN: tl.constexpr) -> tl.tensor:
    """Float32 [rows, queries]. `held` comes from `hold`."""
    scores = zeros(PLAN.rows, PLAN.queries)
    if PLAN.held:
        keys = ()
        for index in tl.static_range(
            tl.constexpr(PLAN.held)
        ):  # all loads set out before the first product waits for one
            keys += _load_keys(scoring.keys, queries, index * PLAN.depth, PLAN)
        for index in tl.static_range(tl.constexpr(PLAN.held * PLAN.key_blocks)):
            scores = product(held[index // PLAN.key_blocks], keys[index], scores, PLAN)
    else:
        for first in range(0, PLAN.width, PLAN.depth):
            context = load_input(scoring.context, rows, first + tl.arange(0, PLAN.depth), PLAN)
            keys = _load_keys(scoring.keys, queries, first, PLAN)
            for block in tl.static_range(tl.constexpr(PLAN.key_blocks)):
                scores = product(context, keys[block], scores, PLAN)
    return scores + load_entries(scoring.terms, queries)[None, :]


@triton.jit
def _pair_addresses(dense: tl.tensor, rows: Rows, queries: Rows) -> tl.tensor:
    """[rows, queries] in a tensor [B,T,J]."""
    return dense + (rows.sample * rows.length + rows.positions)[:, None] * queries.length + queries.positions[None, :]


@triton.jit
def load_pairs(dense: tl.tensor, rows: Rows, queries: Rows) -> tl.tensor:
    return tl.load(_pair_addresses(dense, rows, queries), rows.kept[:, None] & queries.kept[None, :], other=0.0)


@triton.jit
def store_pairs(dense: tl.tensor, rows: Rows, queries: Rows, tile: tl.tensor) -> None:
    exists = (rows.positions < rows.length)[:, None] & (queries.positions < queries.length)[None, :]
    tl.store(_pair_addresses(dense, rows, queries), tile, exists)


@triton.jit(do_not_specialize=["context_len", "query_len"])
def similarity_forward(
    scoring: Scoring, bias: tl.tensor, scores: tl.tensor, context_len: int, query_len: int, PLAN: tl.constexpr
) -> None:
    """One program for each tile of scores."""
    rest, query_tile = split_index(tl.program_id(0), tl.cdiv(query_len, PLAN.queries))
    sample, tile = split_index(rest, tl.cdiv(context_len, PLAN.rows))
    rows = select(None, sample, tile * PLAN.rows, context_len, PLAN.rows)
    queries = select(None, sample, query_tile * PLAN.queries, query_len, PLAN.queries)
    result = score_tile(scoring, rows, queries, (), PLAN)
    if bias is not None:
        result += tl.load(bias).to(tl.float32)
    store_pairs(scores, rows, queries, result)


@triton.jit
def own_copy(queries: Rows) -> Rows:
    """The same rows in this program's partial sums."""
    return select(None, tl.program_id(0), queries.start.to(tl.int32), queries.length, queries.positions.shape[0])


@triton.jit
def add_term_grads(partial: KeyGrads, queries: Rows, score_grad: tl.tensor, started: tl.tensor) -> None:
    own, sums = own_copy(queries), tl.sum(score_grad, 0)
    if started:
        sums += load_entries(partial.terms, own)
    store_entries(partial.terms, own, sums)


@triton.jit
def add_key_grads(
    partial: KeyGrads,
    queries: Rows,
    columns: tl.tensor,
    context: tl.tensor,
    score_grad: tl.tensor,
    started: tl.tensor,
    PLAN: tl.constexpr,
) -> None:
    key_grad = product(tl.trans(score_grad), context, None, PLAN)
    accumulate(partial.keys, own_copy(queries), columns, PLAN.width, key_grad, started)


@triton.jit
def scored_context_grad(
    source: RawQuery, queries: Rows, columns: tl.tensor, score_grad: tl.tensor, row_sums: tl.tensor, PLAN: tl.constexpr
) -> tl.tensor:
    """`score_grad @ keys`, with the weights applied after the product, in float32."""
    WIDTH: tl.constexpr = PLAN.width
    mixed = product(score_grad, load_input(source.query, queries, columns, PLAN), None, PLAN)
    on_product = load_vector(source.weight + 2 * WIDTH, columns, WIDTH)
    return mixed * on_product + row_sums[:, None] * load_vector(source.weight, columns, WIDTH)


@triton.jit(do_not_specialize=["context_len", "query_len", "span"])
def similarity_backward(
    context: View,
    source: RawQuery,
    scores_grad: tl.tensor,
    context_grad: View,
    partial: KeyGrads,
    context_len: int,
    query_len: int,
    span: int,
    PLAN: tl.constexpr,
) -> None:
    """One program for each `span` rows of a sample. `context_grad` is float32 if the query has several tiles."""
    sample, part = split_index(tl.program_id(0), tl.cdiv(context_len, span))
    own_rows = PLAN.rows if PLAN.one_tile else tl.minimum(span, context_len - part * span)
    for query_start in tl.range(0, 1 if PLAN.one_tile else query_len, PLAN.queries, num_stages=1, disable_licm=True):
        queries = select(None, sample, query_start, query_len, PLAN.queries)
        for done in tl.range(0, own_rows, PLAN.rows, num_stages=1, disable_licm=True):
            start = part * span + done
            rows = select(None, sample, start, context_len, PLAN.rows)
            score_grad = load_pairs(scores_grad, rows, queries)
            add_term_grads(partial, queries, score_grad.to(tl.float32), done > 0)
            row_sums = tl.sum(score_grad.to(tl.float32), 1)
            for first in range(0, PLAN.width, PLAN.columns):
                columns = first + tl.arange(0, PLAN.columns)
                tile = load_input(context, rows, columns, PLAN)
                add_key_grads(partial, queries, columns, tile, score_grad, done > 0, PLAN)
                grad = scored_context_grad(source, queries, columns, score_grad, row_sums, PLAN)
                accumulate(context_grad, rows, columns, PLAN.width, grad, query_start > 0)
            tl.debug_barrier()


@triton.jit(do_not_specialize=["query_len", "spans"])
def keys_backward(
    source: RawQuery,
    mask: tl.tensor,
    partial: KeyGrads,
    attended: View,
    query_grad: View,
    weight_grads: View,
    query_len: int,
    spans: int,
    PLAN: tl.constexpr,
) -> None:
    """One program for each tile of the query. `weight_grads` is float32 [B * tiles, 3D].

    `attended` is None, or more partial sums like `partial.keys`, which belong to the query as they are.
    """
    WIDTH: tl.constexpr = PLAN.width
    slot, chunk = split_index(tl.program_id(0), tl.cdiv(WIDTH, PLAN.columns))
    sample, tile = split_index(slot, tl.cdiv(query_len, PLAN.queries))
    queries = select(mask, sample, tile * PLAN.queries, query_len, PLAN.queries)
    columns = chunk * PLAN.columns + tl.arange(0, PLAN.columns)
    key_grad, term_grad = zeros(PLAN.queries, PLAN.columns), zeros(PLAN.queries)
    grad = key_grad
    for part in tl.range(0, spans, num_stages=3):
        theirs = of_sample(queries, queries.sample * spans + part)
        key_grad += load(partial.keys, theirs, columns, WIDTH)
        term_grad += load_entries(partial.terms, theirs)
        if attended is not None:
            grad += load(attended, theirs, columns, WIDTH)

    grad += key_grad * load_vector(source.weight + 2 * WIDTH, columns, WIDTH)
    grad += term_grad[:, None] * load_vector(source.weight + WIDTH, columns, WIDTH)
    store(query_grad, queries, columns, WIDTH, grad)
    query = load_input(source.query, queries, columns, PLAN)
    addresses = row_start(weight_grads, slot, 0, WIDTH) + columns
    tl.store(addresses, tl.sum(key_grad, 0), columns < WIDTH)
    tl.store(addresses + WIDTH, tl.sum(term_grad[:, None] * query, 0), columns < WIDTH)
    tl.store(addresses + 2 * WIDTH, tl.sum(key_grad * query, 0), columns < WIDTH)


@triton.jit(do_not_specialize=["parts"])
def sum_parts(partial: View, total: tl.tensor, parts: int, PLAN: tl.constexpr) -> None:
    """`total` [width] is the sum of float32 `partial` [1, parts, width]. One program for each tile of columns."""
    columns = tl.program_id(0) * PLAN.columns + tl.arange(0, PLAN.columns)
    sums = zeros(PLAN.rows, PLAN.columns)
    for start in tl.range(0, parts, PLAN.rows, num_stages=3):
        sums += load(partial, select(None, tl.full((), 0, tl.int32), start, parts, PLAN.rows), columns, PLAN.width)
    tl.store(total + columns, tl.sum(sums, 0), columns < PLAN.width)
