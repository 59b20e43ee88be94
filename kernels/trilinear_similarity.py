"""The kernels of the trilinear similarity. Bi-attention computes its scores with the same functions.

The weight is [w_context; w_query; w_product]. Folding it into the query makes the scores a plain matrix product:

    key[j] = query[j] * w_product + w_context        term[j] = query[j] . w_query
    score[t,j] = context[t] . key[j] + term[j]

With g for the scores' gradient, the backward pass is:

    d context[t] = sum_j g[t,j] key[j]        d key[j] = sum_t g[t,j] context[t]        d term[j] = sum_t g[t,j]
    d query[j] = d key[j] * w_product + d term[j] * w_query
    d w_context = sum_j d key[j]     d w_query = sum_j d term[j] query[j]     d w_product = sum_j d key[j] * query[j]

`make_keys` computes the keys and terms once, and each program of `similarity_forward` then computes one tile of scores.

In `similarity_backward`, a program takes a span, which is a range of one sample's context rows. It writes its own
partial gradients of the keys and terms, so that no atomics are needed. `keys_backward` adds those up and turns them
into the query's gradient, and `sum_parts` adds up the samples' contributions to the weight's gradient.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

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

KEY_GROUP = tl.constexpr(32)  # keys are padded to a multiple of this, so that their rows are aligned


class Meta(NamedTuple):
    """The compile-time parameters of a similarity or bi-attention kernel."""

    width: int  # D
    dtype: str  # the call's dtype. Under autocast the inputs may be float32, and are rounded as they are loaded.
    precision: str = "ieee"  # `tl.dot`'s input precision
    # A tile size is 0 in a kernel that does not use it.
    rows: int = 0  # context rows in a tile
    queries: int = 0  # query rows in a tile
    depth: int = 0  # columns in one iteration of a dot product over the width
    columns: int = 0  # columns in a tile of a result
    held: int = 0  # context tiles of `depth` columns that stay in registers after scoring: all of them, or none
    one_tile: bool = False  # whether the whole query fits one tile
    # With 2, a second block of keys stores the rounding error of the first. Half-precision keys alone could change
    # which score is the largest, and so send a whole gradient to another query.
    key_blocks: int = 1
    coattention: bool = False
    concat: bool = False


class Scoring(NamedTuple):
    """The operands of the scores."""

    context: View  # [B,T,D]
    keys: Any  # [B, key_blocks * D, padded J], in the call's dtype
    terms: Any  # float32 [B,J]


class RawQuery(NamedTuple):
    """The query and the weight, before they are folded into keys."""

    query: View  # [B,J,D]
    weight: Any  # [3D]


class KeyGrads(NamedTuple):
    """Float32 partial gradients of the keys and terms. Each program has its own index along the first axis."""

    keys: View  # [B * spans, J, D]
    terms: Any  # [B * spans, J]


@triton.jit
def load_input(view: View, rows: Rows, columns: tl.tensor, META: tl.constexpr) -> tl.tensor:
    """Load a tile of the context or the query, rounded to the call's dtype."""
    tile = load(view, rows, columns, META.width)
    if META.dtype == "bfloat16":
        tile = tile.to(tl.bfloat16)
    elif META.dtype == "float16":
        tile = tile.to(tl.float16)
    return tile


@triton.jit
def _key_rows(keys: tl.tensor, queries: Rows, columns: tl.tensor, block: tl.constexpr, META: tl.constexpr) -> tl.tensor:
    """The address of each column of the keys. They are stored transposed, so a column is contiguous."""
    padded_len = (queries.length // KEY_GROUP + 1) * KEY_GROUP
    return keys + ((queries.sample * META.key_blocks + block) * META.width + columns) * padded_len


@triton.jit(do_not_specialize=["query_len"])
def make_keys(
    raw_query: RawQuery, mask: tl.tensor, keys: tl.tensor, terms: tl.tensor, query_len: int, META: tl.constexpr
) -> None:
    """Compute the keys and terms. A program takes KEY_GROUP queries, and reads padded ones as zeros."""
    WIDTH: tl.constexpr = META.width
    sample, group = split_index(tl.program_id(0), query_len // KEY_GROUP + 1)
    queries = row_tile(mask, sample, group * KEY_GROUP, query_len, KEY_GROUP)
    products = zeros(KEY_GROUP, META.columns)
    for first_column in range(0, WIDTH, META.columns):
        columns = first_column + tl.arange(0, META.columns)
        query = load_input(raw_query.query, queries, columns, META)
        products += query * load_vector(raw_query.weight + WIDTH, columns, WIDTH)
        key = query * load_vector(raw_query.weight + 2 * WIDTH, columns, WIDTH)
        key += load_vector(raw_query.weight, columns, WIDTH)
        for block in tl.static_range(tl.constexpr(META.key_blocks)):
            rounded = key.to(query.dtype)
            addresses = _key_rows(keys, queries, columns, block, META)[None, :] + queries.positions[:, None]
            tl.store(addresses, rounded, (columns < WIDTH)[None, :])
            key -= rounded
    store_per_row(terms, queries, tl.sum(products, 1))


@triton.jit
def hold_context(context: View, rows: Rows, META: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Load the `META.held` tiles of these context rows that stay in registers."""
    held = ()
    for index in tl.static_range(tl.constexpr(META.held)):
        held += (load_input(context, rows, index * META.depth + tl.arange(0, META.depth), META),)
    return held


@triton.jit
def _load_keys(keys: tl.tensor, queries: Rows, first_column: tl.tensor, META: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Load a tile [depth, queries] from each block of keys."""
    columns, tiles = first_column + tl.arange(0, META.depth), ()
    for block in tl.static_range(tl.constexpr(META.key_blocks)):
        addresses = _key_rows(keys, queries, columns, block, META)[:, None] + queries.positions[None, :]
        tiles += (tl.load(addresses, (columns < META.width)[:, None], other=0.0),)
    return tiles


@triton.jit
def score_tile(scoring: Scoring, rows: Rows, queries: Rows, held: tl.tuple, META: tl.constexpr) -> tl.tensor:
    """The float32 scores [rows, queries]. `held` comes from `hold_context`, and is ignored if META holds no tiles."""
    scores = zeros(META.rows, META.queries)
    if META.held:
        keys = ()
        # All loads are issued before the first product, so that their latencies overlap.
        for index in tl.static_range(tl.constexpr(META.held)):
            keys += _load_keys(scoring.keys, queries, index * META.depth, META)
        for index in tl.static_range(tl.constexpr(META.held * META.key_blocks)):
            scores = matmul(held[index // META.key_blocks], keys[index], scores, META)
    else:
        for first_column in range(0, META.width, META.depth):
            context = load_input(scoring.context, rows, first_column + tl.arange(0, META.depth), META)
            keys = _load_keys(scoring.keys, queries, first_column, META)
            for block in tl.static_range(tl.constexpr(META.key_blocks)):
                scores = matmul(context, keys[block], scores, META)
    return scores + load_per_row(scoring.terms, queries)[None, :]


@triton.jit
def _pair_addresses(tensor: tl.tensor, rows: Rows, queries: Rows) -> tl.tensor:
    """The addresses [rows, queries] in a contiguous tensor [B,T,J]."""
    return tensor + (rows.sample * rows.length + rows.positions)[:, None] * queries.length + queries.positions[None, :]


@triton.jit
def load_pairs(tensor: tl.tensor, rows: Rows, queries: Rows) -> tl.tensor:
    return tl.load(_pair_addresses(tensor, rows, queries), rows.kept[:, None] & queries.kept[None, :], other=0.0)


@triton.jit
def store_pairs(tensor: tl.tensor, rows: Rows, queries: Rows, tile: tl.tensor) -> None:
    exists = (rows.positions < rows.length)[:, None] & (queries.positions < queries.length)[None, :]
    tl.store(_pair_addresses(tensor, rows, queries), tile, exists)


@triton.jit(do_not_specialize=["context_len", "query_len"])
def similarity_forward(
    scoring: Scoring, bias: tl.tensor, scores: tl.tensor, context_len: int, query_len: int, META: tl.constexpr
) -> None:
    """Each program computes one tile of scores."""
    rest, query_tile = split_index(tl.program_id(0), tl.cdiv(query_len, META.queries))
    sample, tile = split_index(rest, tl.cdiv(context_len, META.rows))
    rows = row_tile(None, sample, tile * META.rows, context_len, META.rows)
    queries = row_tile(None, sample, query_tile * META.queries, query_len, META.queries)
    result = score_tile(scoring, rows, queries, (), META)
    if bias is not None:
        result += tl.load(bias).to(tl.float32)
    store_pairs(scores, rows, queries, result)


@triton.jit
def partial_rows(queries: Rows) -> Rows:
    """The same query rows, but addressing this program's partial sums."""
    return row_tile(None, tl.program_id(0), queries.start.to(tl.int32), queries.length, queries.positions.shape[0])


@triton.jit
def add_term_grads(partial: KeyGrads, queries: Rows, score_grad: tl.tensor, has_earlier: tl.tensor) -> None:
    """Add a tile's contribution to d term, in this program's partial sums."""
    rows, sums = partial_rows(queries), tl.sum(score_grad, 0)
    if has_earlier:
        sums += load_per_row(partial.terms, rows)
        tl.debug_barrier()  # Several warps load each sum, and one of them stores it.
    store_per_row(partial.terms, rows, sums)


@triton.jit
def add_key_grads(
    partial: KeyGrads,
    queries: Rows,
    columns: tl.tensor,
    context: tl.tensor,
    score_grad: tl.tensor,
    has_earlier: tl.tensor,
    META: tl.constexpr,
) -> None:
    """Add a tile's contribution to d key, in this program's partial sums."""
    key_grad = matmul(tl.trans(score_grad), context, None, META)
    accumulate(partial.keys, partial_rows(queries), columns, META.width, key_grad, has_earlier)


@triton.jit
def scored_context_grad(
    raw_query: RawQuery,
    queries: Rows,
    columns: tl.tensor,
    score_grad: tl.tensor,
    row_sums: tl.tensor,
    META: tl.constexpr,
) -> tl.tensor:
    """The context's gradient `score_grad @ keys`. `row_sums` is the sum of `score_grad` over the queries.

    The product uses the query, and the weight is applied afterwards in float32, so the keys' rounding does not enter.
    """
    WIDTH: tl.constexpr = META.width
    weighted_query = matmul(score_grad, load_input(raw_query.query, queries, columns, META), None, META)
    w_product = load_vector(raw_query.weight + 2 * WIDTH, columns, WIDTH)
    return weighted_query * w_product + row_sums[:, None] * load_vector(raw_query.weight, columns, WIDTH)


@triton.jit(do_not_specialize=["context_len", "query_len", "span"])
def similarity_backward(
    context: View,
    raw_query: RawQuery,
    scores_grad: tl.tensor,
    context_grad: View,
    partial: KeyGrads,
    context_len: int,
    query_len: int,
    span: int,
    META: tl.constexpr,
) -> None:
    """Each program takes `span` context rows of one sample through all tiles of the query.

    `context_grad` is float32 if the query has several tiles, since each of them adds to it.
    """
    sample, part = split_index(tl.program_id(0), tl.cdiv(context_len, span))
    span_rows = META.rows if META.one_tile else tl.minimum(span, context_len - part * span)
    for query_start in tl.range(0, 1 if META.one_tile else query_len, META.queries, num_stages=1, disable_licm=True):
        queries = row_tile(None, sample, query_start, query_len, META.queries)
        for row_offset in tl.range(0, span_rows, META.rows, num_stages=1, disable_licm=True):
            start = part * span + row_offset
            rows = row_tile(None, sample, start, context_len, META.rows)
            score_grad = load_pairs(scores_grad, rows, queries)
            add_term_grads(partial, queries, score_grad.to(tl.float32), row_offset > 0)
            row_sums = tl.sum(score_grad.to(tl.float32), 1)
            for first_column in range(0, META.width, META.columns):
                columns = first_column + tl.arange(0, META.columns)
                tile = load_input(context, rows, columns, META)
                add_key_grads(partial, queries, columns, tile, score_grad, row_offset > 0, META)
                grad = scored_context_grad(raw_query, queries, columns, score_grad, row_sums, META)
                accumulate(context_grad, rows, columns, META.width, grad, query_start > 0)
            tl.debug_barrier()


@triton.jit(do_not_specialize=["query_len", "spans"])
def keys_backward(
    raw_query: RawQuery,
    mask: tl.tensor,
    partial: KeyGrads,
    value_grads: View,
    query_grad: View,
    weight_grads: View,
    query_len: int,
    spans: int,
    META: tl.constexpr,
) -> None:
    """Turn the partial gradients of the keys and terms into the query's gradient. A program takes one tile of it.

    `weight_grads` is float32 [B * tiles, 3D], and receives each query tile's contribution to the weight's gradient.
    `value_grads` is None, or partial sums shaped like `partial.keys` that are added to the query's gradient unchanged.
    Bi-attention passes the gradient of the query's use as values there.
    """
    WIDTH: tl.constexpr = META.width
    slot, column_block = split_index(tl.program_id(0), tl.cdiv(WIDTH, META.columns))
    sample, tile = split_index(slot, tl.cdiv(query_len, META.queries))
    queries = row_tile(mask, sample, tile * META.queries, query_len, META.queries)
    columns = column_block * META.columns + tl.arange(0, META.columns)
    key_grad, term_grad = zeros(META.queries, META.columns), zeros(META.queries)
    grad = key_grad
    for part in tl.range(0, spans, num_stages=3):
        part_rows = with_sample(queries, queries.sample * spans + part)
        key_grad += load(partial.keys, part_rows, columns, WIDTH)
        term_grad += load_per_row(partial.terms, part_rows)
        if value_grads is not None:
            grad += load(value_grads, part_rows, columns, WIDTH)

    grad += key_grad * load_vector(raw_query.weight + 2 * WIDTH, columns, WIDTH)
    grad += term_grad[:, None] * load_vector(raw_query.weight + WIDTH, columns, WIDTH)
    store(query_grad, queries, columns, WIDTH, grad)
    query = load_input(raw_query.query, queries, columns, META)
    addresses = row_start(weight_grads, slot, 0, WIDTH) + columns
    tl.store(addresses, tl.sum(key_grad, 0), columns < WIDTH)
    tl.store(addresses + WIDTH, tl.sum(term_grad[:, None] * query, 0), columns < WIDTH)
    tl.store(addresses + 2 * WIDTH, tl.sum(key_grad * query, 0), columns < WIDTH)


@triton.jit(do_not_specialize=["parts"])
def sum_parts(partial: View, total: tl.tensor, parts: int, META: tl.constexpr) -> None:
    """Sum float32 `partial` [1, parts, width] into `total` [width]. A program takes one tile of columns."""
    columns = tl.program_id(0) * META.columns + tl.arange(0, META.columns)
    sums = zeros(META.rows, META.columns)
    for start in tl.range(0, parts, META.rows, num_stages=3):
        sums += load(partial, row_tile(None, tl.full((), 0, tl.int32), start, parts, META.rows), columns, META.width)
    tl.store(total + columns, tl.sum(sums, 0), columns < META.width)
