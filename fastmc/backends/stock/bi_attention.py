"""The trilinear similarity and bi-attention as batched matrix products."""

import torch
from torch import Tensor

from fastmc.backends.calls import BiAttention, TrilinearSimilarity
from fastmc.backends.stock.dtypes import in_one_dtype
from fastmc.backends.stock.padding import flags, softmax, zeroed


def _scores(context: Tensor, query: Tensor, weight: Tensor) -> Tensor:
    w_context, w_query, w_product = weight.reshape(3, -1)
    keys = torch.addcmul(w_context, query, w_product)
    return torch.baddbmm((query @ w_query).unsqueeze(1), context, keys.transpose(1, 2))


def trilinear_similarity(call: TrilinearSimilarity) -> list[Tensor]:
    call = in_one_dtype(call)
    scores = _scores(call.context, call.query, call.weight)
    return [scores if call.bias is None else scores + call.bias]


def bi_attention(call: BiAttention) -> list[Tensor]:
    call = in_one_dtype(call)
    context_rows = flags(call.context_mask, call.context, "bi_attention: context_mask")
    query_rows = flags(call.query_mask, call.query, "bi_attention: query_mask")
    context_rows, query_rows = (None if x is None else x.unsqueeze(2) for x in (context_rows, query_rows))
    query_columns = None if query_rows is None else query_rows.transpose(1, 2)
    output_rows = context_rows if call.zero_padding else None  # Otherwise padded rows get outputs too.

    context, query = zeroed(call.context, output_rows), zeroed(call.query, query_rows)
    scores = _scores(
        context if call.score_context is None else zeroed(call.score_context, output_rows),
        query if call.score_query is None else zeroed(call.score_query, query_rows),
        call.weight,
    )
    weights = zeroed(softmax(scores, query_columns, 2), output_rows)
    values = context if call.zero_padding else zeroed(context, context_rows)
    if call.mode == "max" and query.shape[1] > 0:
        visible = scores if query_columns is None else torch.where(query_columns, scores, torch.finfo(scores.dtype).min)
        pooled = softmax(visible.max(2, keepdim=True).values, context_rows, 1).transpose(1, 2).bmm(values)
        # All context positions share this one row [B,1,D], which is zeros for a sample with an empty query.
        q2c = zeroed(pooled, None if query_rows is None else query_rows.any(1, keepdim=True))
        q2c = zeroed(q2c, output_rows)
    else:  # With no query positions, this gives zeros in either mode.
        q2c = weights.bmm(softmax(scores, context_rows, 1).transpose(1, 2).bmm(values))
    c2q = weights.bmm(query)

    if call.concat:
        outputs = [torch.cat([context, c2q, context * c2q, context * q2c], 2)]
    else:
        outputs = [c2q, q2c.expand_as(c2q).clone()]
    return [*outputs, weights] if call.need_weights else outputs
