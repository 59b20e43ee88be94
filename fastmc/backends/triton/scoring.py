"""The host code that the similarity and bi-attention share: the keys, the division of rows, and their gradients.

`kernels/trilinear_similarity.py` defines keys, terms and spans.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from fastmc._kernels.tiles import View
from fastmc._kernels.trilinear_similarity import (
    KEY_GROUP,
    KeyGrads,
    Meta,
    RawQuery,
    keys_backward,
    make_keys,
    sum_parts,
)
from fastmc.backends.calls import dtype_of
from fastmc.backends.triton.attention_tiles import Tiles
from fastmc.backends.triton.launch import (
    Config,
    cdiv,
    copy_to_grad,
    dense,
    empty_float32,
    grad_buffer,
    input_view,
    launch,
    tile_for,
    view,
)

_KEY_GROUP: int = KEY_GROUP.value
_ENOUGH_PROGRAMS = 1024  # several for each multiprocessor of the largest GPU


def dtype_name(call: Any) -> str:
    return str(dtype_of(call)).removeprefix("torch.")


def config_for(meta: Meta, tiles: Tiles) -> Config:
    """Complete `meta` with the table's tiles, cut down to its width."""
    depth, columns = tile_for(meta.width, tiles.depth), tile_for(meta.width, tiles.columns)
    held = cdiv(meta.width, depth) if tiles.holds_context else 0
    meta = meta._replace(rows=tiles.rows, depth=depth, columns=columns, held=held)
    return Config(meta, tiles.warps, tiles.stages, tiles.registers)


def span_for(length: int, min_span: int, other_programs: int) -> int:
    """The context rows for each program, as a multiple of `min_span`, when the rest of the grid has `other_programs`.

    Every span has partial sums of the query's size, so once there are enough programs to fill the GPU, spans grow
    instead.
    """
    return min_span * max(1, cdiv(length, min_span * cdiv(_ENOUGH_PROGRAMS, max(1, other_programs))))


def backward_span(context_len: int, query: Tensor, meta: Meta) -> int:
    """The span of a backward kernel. If the query fits one tile, the kernel has no loop and takes one tile of rows."""
    batch, length, _ = query.shape
    return meta.rows if meta.one_tile else span_for(context_len, 64, batch * cdiv(length, meta.queries))


@functools.cache
def _query_config(width: int, dtype: str, key_blocks: int) -> Config:
    return Config(Meta(width, dtype, queries=16, columns=tile_for(width, 64), key_blocks=key_blocks))


def raw_query(query: Tensor, weight: Tensor) -> RawQuery:
    return RawQuery(input_view(query, query.shape[2]), dense(weight))


def allocate_keys(call: Any, blocks: int) -> list[Tensor]:
    """Allocate the keys and the terms, in the shapes that `Scoring` gives."""
    query, (batch, length, width) = call.query, call.query.shape
    padded_len = (length // _KEY_GROUP + 1) * _KEY_GROUP
    return [
        query.new_empty((batch, blocks * width, padded_len), dtype=dtype_of(call)),
        empty_float32(query, batch, length),
    ]


def fill_keys(source: RawQuery, mask: Tensor | None, keys: Tensor, terms: Tensor) -> None:
    (batch, rows, padded_len), width = keys.shape, source.query.data.shape[2]
    config = _query_config(width, str(keys.dtype).removeprefix("torch."), rows // width)
    launch(make_keys, batch * padded_len // _KEY_GROUP, keys.device, config, source, mask, keys, terms, terms.shape[1])


def context_sums(grad: Tensor | None, context: Tensor, one_tile: bool) -> Tensor:
    """The buffer for a context's gradient. It is float32 if several query tiles add to it, to round only once."""
    return grad_buffer(grad, context, None if one_tile else torch.float32)


def allocate_key_grads(query: Tensor, spans: int) -> KeyGrads:
    batch, length, width = query.shape
    return KeyGrads(
        view(empty_float32(query, batch * spans, length, width)), empty_float32(query, batch * spans, length)
    )


def finish_query(
    dtype: str,
    source: RawQuery,
    mask: Tensor | None,
    partial: KeyGrads,
    value_grads: View | None,
    query_grad: Tensor | None,
    weight_grad: Tensor | None,
) -> None:
    """Turn the keys' partial gradients into those of the query and the weight."""
    query = source.query.data
    batch, length, width = query.shape
    config = _query_config(width, dtype, 1)
    weight_parts = empty_float32(query, batch * cdiv(length, config.meta.queries), 3 * width)
    buffer = grad_buffer(query_grad, query)
    results = view(buffer), view(weight_parts)
    args: tuple[Any, ...] = (
        source,
        mask,
        partial,
        value_grads,
        *results,
        length,
        partial.terms.shape[0] // max(1, batch),
    )
    launch(keys_backward, weight_parts.shape[0] * cdiv(width, config.meta.columns), query.device, config, *args)
    copy_to_grad(query_grad, buffer)
    if weight_grad is not None:
        config = Config(Meta(3 * width, "float32", rows=64, columns=32))
        args = view(weight_parts.unsqueeze(0)), weight_grad, len(weight_parts)
        launch(sum_parts, cdiv(3 * width, config.meta.columns), query.device, config, *args)
