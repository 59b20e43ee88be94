"""Launches of `trilinear_similarity`."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fastmc._kernels.trilinear_similarity import Plan, Scoring, similarity_backward, similarity_forward
from fastmc.backends.calls import TrilinearSimilarity, dtype_of
from fastmc.backends.triton import launch as card
from fastmc.backends.triton import scoring
from fastmc.backends.triton.flow_tiles import Bucket, query_bucket, similarity_tiles
from fastmc.backends.triton.launch import (
    Config,
    arithmetic,
    cdiv,
    deliver,
    dense,
    input_view,
    launch,
    precision,
    view,
)

NEEDS_OUTPUTS = False


@functools.cache
def _configs(width: int, dtype: str, kind: str, bucket: Bucket, shared_memory: int) -> tuple[Config, Config]:
    """For forward and backward."""
    plan = Plan(width, dtype, precision(kind), 0, bucket.queries, 0, 0)
    forward, backward = similarity_tiles(kind, bucket, shared_memory)
    return scoring.config_for(plan, forward), scoring.config_for(plan._replace(one_tile=bucket.one_tile), backward)


def _configs_for(call: TrilinearSimilarity) -> tuple[Config, Config]:
    kind, shared_memory = arithmetic(dtype_of(call)), card.shared_memory(call.context.device)
    bucket = query_bucket(call.query.shape[1], kind)
    return _configs(call.context.shape[2], scoring.dtype_name(call), kind, bucket, shared_memory)


def allocate_saved(call: TrilinearSimilarity) -> list[Tensor]:
    return []


def forward(call: TrilinearSimilarity, outputs: Sequence[Tensor], saved: Sequence[Tensor]) -> None:
    [scores], config = outputs, _configs_for(call)[0]
    batch, context_len, query_len = scores.shape
    programs = batch * cdiv(context_len, config.plan.rows) * cdiv(query_len, config.plan.queries)
    keys = scoring.allocate_keys(call, 1)
    scoring.fill_keys(scoring.raw_query(call.query, call.weight), None, *keys)
    operands = Scoring(input_view(call.context, config.plan.width), *keys)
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
    upstream = dense(output_grads[0])
    if upstream is None:
        upstream = call.context.new_zeros((batch, context_len, query_len), dtype=dtype_of(call))
    config = _configs_for(call)[1]
    span = scoring.backward_span(context_len, call.query, config.plan)
    spans = cdiv(context_len, span)
    source, partial = scoring.raw_query(call.query, call.weight), scoring.allocate_key_grads(call.query, spans)
    sums = scoring.context_sums(grads.context, call.context, config.plan.one_tile)
    args = input_view(call.context, config.plan.width), source, upstream, view(sums), partial
    launch(similarity_backward, batch * spans, upstream.device, config, *args, context_len, query_len, span)
    deliver(grads.context, sums)
    scoring.finish_query(config.plan.dtype, source, None, partial, None, grads.query, grads.weight)
    if grads.bias is not None:
        grads.bias.copy_(upstream.sum(dtype=torch.float32))
