"""The launcher of `trilinear_similarity`. `kernels/trilinear_similarity.py` gives the formulas."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastmc._kernels.trilinear_similarity import Meta, Scoring, similarity_backward, similarity_forward
from fastmc.backends.calls import TrilinearSimilarity, dtype_of
from fastmc.backends.triton import launch as gpu
from fastmc.backends.triton import scoring
from fastmc.backends.triton.attention_tiles import Bucket, query_bucket, similarity_tiles
from fastmc.backends.triton.launch import (
    Config,
    arithmetic,
    cdiv,
    copy_to_grad,
    dense,
    input_view,
    launch,
    precision,
    view,
)

NEEDS_OUTPUTS = False


class _Configs(NamedTuple):
    forward: Config
    backward: Config


@functools.cache
def _configs(width: int, dtype: str, kind: str, bucket: Bucket, shared_memory: int) -> _Configs:
    meta = Meta(width, dtype, precision(kind), queries=bucket.queries)
    tiles = similarity_tiles(kind, bucket, shared_memory)
    return _Configs(
        forward=scoring.config_for(meta, tiles.forward),
        backward=scoring.config_for(meta._replace(one_tile=bucket.one_tile), tiles.backward),
    )


def _configs_for(call: TrilinearSimilarity) -> _Configs:
    kind, shared_memory = arithmetic(dtype_of(call)), gpu.shared_memory(call.context.device)
    bucket = query_bucket(call.query.shape[1], kind)
    return _configs(call.context.shape[2], scoring.dtype_name(call), kind, bucket, shared_memory)


def allocate_saved(call: TrilinearSimilarity) -> list[Tensor]:
    return []


def forward(call: TrilinearSimilarity, outputs: Sequence[Tensor], saved: Sequence[Tensor]) -> None:
    [scores], config = outputs, _configs_for(call).forward
    batch, context_len, query_len = scores.shape
    programs = batch * cdiv(context_len, config.meta.rows) * cdiv(query_len, config.meta.queries)
    keys = scoring.allocate_keys(call, blocks=1)
    scoring.fill_keys(scoring.raw_query(call.query, call.weight), None, *keys)
    operands = Scoring(input_view(call.context, config.meta.width), *keys)
    launch(
        similarity_forward, programs, scores.device, config, operands, dense(call.bias), scores, context_len, query_len
    )


def backward(
    call: TrilinearSimilarity,
    saved: Sequence[Tensor],
    output_grads: Sequence[Tensor | None],
    grads: TrilinearSimilarity,
) -> None:
    (batch, context_len, _), query_len = call.context.shape, call.query.shape[1]
    scores_grad = dense(output_grads[0])
    if scores_grad is None:
        scores_grad = call.context.new_zeros((batch, context_len, query_len), dtype=dtype_of(call))
    config = _configs_for(call).backward
    span = scoring.backward_span(context_len, call.query, config.meta)
    spans = cdiv(context_len, span)
    source, partial = scoring.raw_query(call.query, call.weight), scoring.allocate_key_grads(call.query, spans)
    context_grad = scoring.context_sums(grads.context, call.context, config.meta.one_tile)
    args = input_view(call.context, config.meta.width), source, scores_grad, view(context_grad), partial
    launch(similarity_backward, batch * spans, scores_grad.device, config, *args, context_len, query_len, span)
    copy_to_grad(grads.context, context_grad)
    scoring.finish_query(config.meta.dtype, source, None, partial, None, grads.query, grads.weight)
    if grads.bias is not None:
        grads.bias.copy_(scores_grad.sum(dtype=torch.float32))
