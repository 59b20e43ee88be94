"""Tiles, keys and gradient buffers that the similarity and bi-attention share."""

import functools
from typing import Any

import torch
from torch import Tensor

from fastmc._kernels.tiles import View
from fastmc._kernels.trilinear_similarity import (
    KEY_GROUP,
    KeyGrads,
    Plan,
    RawQuery,
    keys_backward,
    make_keys,
    sum_parts,
)
from fastmc.backends.calls import dtype_of
from fastmc.backends.triton.flow_tiles import Tiles
from fastmc.backends.triton.launch import (
    Config,
    cdiv,
    deliver,
    dense,
    floats,
    grad_buffer,
    input_view,
    launch,
    tile_for,
    view,
)

_KEY_GROUP: int = KEY_GROUP.value
_ENOUGH_PROGRAMS = 1024  # several for each multiprocessor of the largest card


def dtype_name(call: Any) -> str:
    return str(dtype_of(call)).removeprefix("torch.")


def config_for(plan: Plan, tiles: Tiles) -> Config:
    """`plan` with the table's tiles, cut down to its width."""
    depth, columns = tile_for(plan.width, tiles.depth), tile_for(plan.width, tiles.columns)
    held = cdiv(plan.width, depth) if tiles.holds_context else 0
    plan = plan._replace(rows=tiles.rows, depth=depth, columns=columns, held=held)
    return Config(plan, tiles.warps, tiles.stages, tiles.registers)


def span_for(length: int, least: int, others: int) -> int:
    """Context rows for each program, in multiples of `least`, when the rest of the grid has `others` programs.

    Every span has partial sums of the query's size, so spans grow once the card is full.
    """
    return least * max(1, cdiv(length, least * cdiv(_ENOUGH_PROGRAMS, max(1, others))))


def backward_span(context_len: int, query: Tensor, plan: Plan) -> int:
    """One tile of rows for a query of one tile, since such a kernel has no loop over rows."""
    batch, length, _ = query.shape
    return plan.rows if plan.one_tile else span_for(context_len, 64, batch * cdiv(length, plan.queries))


@functools.cache
def _query_config(width: int, dtype: str, key_blocks: int) -> Config:
    return Config(Plan(width, dtype, "ieee", 0, 16, 0, tile_for(width, 64), key_blocks=key_blocks))


def raw_query(query: Tensor, weight: Tensor) -> RawQuery:
    return RawQuery(input_view(query, query.shape[2]), dense(weight))


def allocate_keys(call: Any, blocks: int) -> list[Tensor]:
    """The keys and the terms."""
    query, (batch, length, width) = call.query, call.query.shape
    padded_len = (length // _KEY_GROUP + 1) * _KEY_GROUP
    return [query.new_empty((batch, blocks * width, padded_len), dtype=dtype_of(call)), floats(query, batch, length)]


def fill_keys(source: RawQuery, mask: Tensor | None, keys: Tensor, terms: Tensor) -> None:
    (batch, rows, padded_len), width = keys.shape, source.query.data.shape[2]
    config = _query_config(width, str(keys.dtype).removeprefix("torch."), rows // width)
    launch(make_keys, batch * padded_len // _KEY_GROUP, keys.device, config, source, mask, keys, terms, terms.shape[1])


def context_sums(grad: Tensor | None, context: Tensor, one_tile: bool) -> Tensor:
    """Where a context's gradient is added up: in place, unless that would round it several times."""
    return grad_buffer(grad, context, None if one_tile else torch.float32)


def allocate_key_grads(query: Tensor, spans: int) -> KeyGrads:
    batch, length, width = query.shape
    return KeyGrads(view(floats(query, batch * spans, length, width)), floats(query, batch * spans, length))


def finish_query(
    dtype: str,
    source: RawQuery,
    mask: Tensor | None,
    partial: KeyGrads,
    attended: View | None,
    query_grad: Tensor | None,
    weight_grad: Tensor | None,
) -> None:
    """Turn the keys' partial gradients into those of the query and the weight."""
    query = source.query.data
    batch, length, width = query.shape
    config = _query_config(width, dtype, 1)
    by_tile = floats(query, batch * cdiv(length, config.plan.queries), 3 * width)
    buffer = grad_buffer(query_grad, query)
    results = view(buffer), view(by_tile)
    args: tuple[Any, ...] = source, mask, partial, attended, *results, length, partial.terms.shape[0] // max(1, batch)
    launch(keys_backward, by_tile.shape[0] * cdiv(width, config.plan.columns), query.device, config, *args)
    deliver(query_grad, buffer)
    if weight_grad is not None:
        config = Config(Plan(3 * width, "float32", "ieee", 64, 0, 0, 32))
        args = view(by_tile.unsqueeze(0)), weight_grad, len(by_tile)
        launch(sum_parts, cdiv(3 * width, config.plan.columns), query.device, config, *args)
