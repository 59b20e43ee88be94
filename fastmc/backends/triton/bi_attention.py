"""The launcher of `bi_attention`. `kernels/bi_attention.py` and its backward file describe the sequence of kernels."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastmc._kernels import bi_attention_backward as backward_kernels
from fastmc._kernels.bi_attention import Operands, Outputs, PartialPools, Saved, attend, merge_pools, pool_context
from fastmc._kernels.bi_attention_backward import Grads, IncomingGrads
from fastmc._kernels.softmax import SoftmaxStats
from fastmc._kernels.tiles import View
from fastmc._kernels.trilinear_similarity import Meta, RawQuery, Scoring
from fastmc.backends.calls import BiAttention, dtype_of
from fastmc.backends.triton import launch as gpu
from fastmc.backends.triton import scoring
from fastmc.backends.triton.attention_tiles import BiAttentionTiles, bi_attention_tiles, query_bucket
from fastmc.backends.triton.launch import (
    Config,
    arithmetic,
    cdiv,
    copy_to_grad,
    dense,
    empty_float32,
    input_view,
    launch,
    precision,
    sum_into,
    tile_for,
    view,
)
from fastmc.backends.triton.scoring import span_for

NEEDS_OUTPUTS = False
# The fewest context rows that a program takes in a sum over the context.
_MIN_POOLING_SPAN = 192  # so that partial pools stay a small part of the memory traffic
_MIN_BACKWARD_SPAN = 512  # so that an ordinary context is one span, and needs no launch to add its spans up


class _Configs(NamedTuple):
    attend: Config
    pool: Config  # for coattention's sums over the context, forward and backward
    merge: Config  # for combining partial pools
    sum_rows: Config  # for the gradient of the one pooled row of "max"
    backward: Config


def _key_blocks(dtype: torch.dtype, mode: str) -> int:
    return 2 if dtype != torch.float32 and mode == "max" else 1


@functools.cache
def _configs(meta: Meta, tiles: BiAttentionTiles) -> _Configs:
    merge = Meta(meta.width, meta.dtype, rows=32, columns=tile_for(meta.width, 128))
    merge = merge._replace(coattention=meta.coattention, concat=meta.concat)
    return _Configs(
        attend=scoring.config_for(meta, tiles.attend),
        pool=scoring.config_for(meta, tiles.pool),
        merge=Config(merge),
        # Narrow tiles give many programs, so that one can take a whole context and no partial sums need adding.
        sum_rows=Config(merge._replace(rows=64, columns=tile_for(meta.width, 32)), stages=3),
        backward=scoring.config_for(meta, tiles.backward),
    )


def _configs_for(call: BiAttention) -> _Configs:
    dtype, width = dtype_of(call), call.context.shape[2]
    kind, shared_memory = arithmetic(dtype), gpu.shared_memory(call.context.device)
    bucket = query_bucket(call.query.shape[1], kind)
    meta = Meta(
        width=width,
        dtype=scoring.dtype_name(call),
        precision=precision(kind),
        queries=bucket.queries,
        one_tile=bucket.one_tile,
        key_blocks=_key_blocks(dtype, call.mode),
        coattention=call.mode == "coattention",
        concat=call.concat,
    )
    return _configs(meta, bi_attention_tiles(kind, bucket, shared_memory, width, call.score_context is not None))


def _operands(call: BiAttention, keys: Sequence[Tensor]) -> tuple[Operands, RawQuery]:
    width, context_mask = call.context.shape[2], dense(call.context_mask)
    source = scoring.raw_query(call.query if call.score_query is None else call.score_query, call.weight)
    operands = Operands(
        Scoring(input_view(call.context if call.score_context is None else call.score_context, width), *keys),
        None if call.score_context is None else input_view(call.context, width),
        source.query if call.score_query is None else input_view(call.query, width),
        context_mask,
        context_mask if call.zero_padding else None,
        dense(call.query_mask),
    )
    return operands, source


def _allocate_keys(call: BiAttention) -> list[Tensor]:
    return scoring.allocate_keys(call, _key_blocks(dtype_of(call), call.mode))


def allocate_saved(call: BiAttention) -> list[Tensor]:
    """Allocate the keys and terms, then the two softmaxes' statistics, the pooled vectors, and for "max" the argmax."""
    context = call.context
    batch, length, width = context.shape
    pools = 1 if call.mode == "max" else call.query.shape[1]
    statistics = [empty_float32(context, batch, count) for count in (length, length, pools, pools)]
    common = [*_allocate_keys(call), *statistics]
    if call.mode == "max":
        return [*common, empty_float32(context, batch, 1, width), context.new_empty((batch, length), dtype=torch.int32)]
    return [*common, context.new_empty(call.query.shape, dtype=dtype_of(call))]


def _saved(tensors: Sequence[Tensor]) -> Saved:
    _keys, _terms, row_max, row_scale, pool_max, pool_scale, pooled, *argmax = tensors
    row_stats, pool_stats = SoftmaxStats(row_max, row_scale), SoftmaxStats(pool_max, pool_scale)
    return Saved(row_stats, argmax[0] if argmax else None, pool_stats, view(pooled))


def _partial_pools(like: Tensor, count: int) -> PartialPools:
    return PartialPools(
        empty_float32(like, count), empty_float32(like, count), empty_float32(like, count, like.shape[2])
    )


def _pooling_grid(call: BiAttention, meta: Meta, min_span: int) -> tuple[int, int, int]:
    """For coattention's sums over the context: the rows in a span, the spans in a sample, and the programs."""
    batch, length, width = call.context.shape
    other_programs = batch * cdiv(call.query.shape[1], meta.queries) * cdiv(width, meta.columns)
    span = span_for(length, min_span, other_programs)
    return span, cdiv(length, span), other_programs * cdiv(length, span)


def _forward_max(
    call: BiAttention, configs: _Configs, operands: Operands, results: Outputs, saved_state: Saved
) -> None:
    (batch, context_len, width), query_len, device = call.context.shape, call.query.shape[1], call.context.device
    tiles, column_blocks = cdiv(context_len, configs.attend.meta.rows), cdiv(width, configs.merge.meta.columns)
    partial = _partial_pools(call.context, batch * tiles)
    launch(
        attend, batch * tiles, device, configs.attend, operands, results, saved_state, partial, context_len, query_len
    )
    # Every span reads all the partial pools, so their number is limited even for a small batch.
    span = span_for(context_len, min_span=128, other_programs=max(batch * column_blocks, 8))
    args = operands, results.q2c, saved_state, partial, context_len, 1, tiles, span
    launch(merge_pools, batch * column_blocks * cdiv(context_len, span), device, configs.merge, *args)


def _forward_coattention(
    call: BiAttention, configs: _Configs, operands: Operands, results: Outputs, saved_state: Saved
) -> None:
    (batch, context_len, width), query_len, device = call.context.shape, call.query.shape[1], call.context.device
    if saved_state.pooled is None:
        saved_state = saved_state._replace(pooled=view(call.query.new_empty(call.query.shape, dtype=dtype_of(call))))
    span, spans, programs = _pooling_grid(call, configs.pool.meta, _MIN_POOLING_SPAN)
    partial = _partial_pools(call.context, batch * query_len * spans)
    launch(pool_context, programs, device, configs.pool, operands, partial, context_len, query_len, span)
    programs = batch * query_len * cdiv(width, configs.merge.meta.columns)
    # This launch writes no q2c, so it needs no operands, and its context length and span are both 1.
    launch(merge_pools, programs, device, configs.merge, None, None, saved_state, partial, 1, query_len, spans, 1)
    programs = batch * cdiv(context_len, configs.attend.meta.rows)
    launch(attend, programs, device, configs.attend, operands, results, saved_state, None, context_len, query_len)


def forward(call: BiAttention, outputs: Sequence[Tensor], saved: Sequence[Tensor]) -> None:
    if call.context.numel() == 0:
        return
    configs, keys = _configs_for(call), saved[:2] or _allocate_keys(call)
    operands, source = _operands(call, keys)
    scoring.fill_keys(source, operands.query_mask, *keys)
    c2q, q2c = view(outputs[0]), view(outputs[0 if call.concat else 1])
    results = Outputs(c2q, q2c, outputs[-1] if call.need_weights else None)
    run = _forward_max if call.mode == "max" else _forward_coattention
    run(call, configs, operands, results, _saved(saved) if saved else Saved(None, None, None, None))


def _output_grads(call: BiAttention, output_grads: Sequence[Tensor | None]) -> Outputs:
    """The outputs' gradients as the kernels read them, with zeros for a c2q or q2c that has none."""
    width = call.context.shape[2]

    def or_zeros(grad: Tensor | None) -> View:
        if grad is None:
            batch, length, _ = call.context.shape
            grad = call.context.new_zeros((length, 4 * width if call.concat else width), dtype=dtype_of(call))
            grad = grad.expand(batch, -1, -1)
        return input_view(grad, width)

    c2q = or_zeros(output_grads[0])
    q2c = c2q if call.concat else or_zeros(output_grads[1])
    return Outputs(c2q, q2c, dense(output_grads[-1]) if call.need_weights else None)


def _pool_sums(
    call: BiAttention, configs: _Configs, operands: Operands, saved_state: Saved, grad_outputs: Outputs
) -> View:
    """Compute `IncomingGrads.pool_sums`, the backward pass's sums over the whole context."""
    context, device = call.context, call.context.device
    (batch, context_len, width), query_len = context.shape, call.query.shape[1]
    if call.mode == "max":
        other_programs = batch * cdiv(width, configs.sum_rows.meta.columns)
        span = span_for(context_len, _MIN_BACKWARD_SPAN, other_programs)
        spans = cdiv(context_len, span)
        partial = empty_float32(context, batch, spans, 1, 2 * width)
        args = operands, saved_state, grad_outputs, partial, context_len, span
        launch(backward_kernels.max_pool_backward, other_programs * spans, device, configs.sum_rows, *args)
    else:
        span, spans, programs = _pooling_grid(call, configs.pool.meta, _MIN_BACKWARD_SPAN)
        partial = empty_float32(context, batch, spans, query_len, 2 * width)
        rest = grad_outputs, view(partial.flatten(0, 1)), context_len, query_len, span
        launch(backward_kernels.coattention_pool_backward, programs, device, configs.pool, operands, saved_state, *rest)
    return view(partial.squeeze(1) if spans == 1 else partial.sum(1))


def backward(
    call: BiAttention, saved: Sequence[Tensor], output_grads: Sequence[Tensor | None], grads: BiAttention
) -> None:
    context, device = call.context, call.context.device
    (batch, context_len, width), query_len = context.shape, call.query.shape[1]
    configs, saved_state, grad_outputs = _configs_for(call), _saved(saved), _output_grads(call, output_grads)
    operands, source = _operands(call, saved[:2])
    config, meta = configs.backward, configs.backward.meta
    row_means = None if meta.one_tile else empty_float32(context, batch, context_len)
    kernel_args = (
        operands,
        saved_state,
        IncomingGrads(grad_outputs, _pool_sums(call, configs, operands, saved_state, grad_outputs), row_means),
    )
    if not meta.one_tile:
        programs = batch * cdiv(context_len, meta.rows)
        launch(backward_kernels.mean_weight_grads, programs, device, config, *kernel_args, context_len, query_len)

    span = scoring.backward_span(context_len, call.query, meta)
    spans = cdiv(context_len, span)
    targets = [grads.context] if call.score_context is None else [grads.score_context, grads.context]
    context_grads = [scoring.context_sums(grad, context, meta.one_tile) for grad in targets]
    partial = scoring.allocate_key_grads(call.query, spans)
    value_grads = empty_float32(context, batch * spans, query_len, width)
    buffers = Grads(
        scored_context=view(context_grads[0]),
        context=None if call.score_context is None else view(context_grads[1]),
        keys=partial,
        query=view(value_grads),
    )
    args = *kernel_args, source, buffers, context_len, query_len, span
    launch(backward_kernels.attend_backward, batch * spans, device, config, *args)

    for grad, buffer in zip(targets, context_grads, strict=True):
        copy_to_grad(grad, buffer)
    if call.score_query is None:
        scoring.finish_query(meta.dtype, source, operands.query_mask, partial, buffers.query, grads.query, grads.weight)
    else:
        scoring.finish_query(meta.dtype, source, operands.query_mask, partial, None, grads.score_query, grads.weight)
        sum_into(grads.query, value_grads.view(batch, spans, query_len, width), 1)
