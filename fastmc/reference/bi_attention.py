"""Context-to-query (c2q) and query-to-context (q2c) attention, for the context C and the query Q.

S = trilinear_similarity(C, Q)              [B,T,J]
c2q = softmax_J(S) Q
q2c = softmax_T(max_J(S))^T C               in mode "max", the same for every context position
q2c = softmax_J(S) softmax_T(S)^T C         in mode "coattention"
"""

import torch
from torch import Tensor

from fastmc.backends.calls import BiAttention, TrilinearSimilarity
from fastmc.reference.masks import kept, masked_softmax
from fastmc.reference.trilinear_similarity import trilinear_similarity


def bi_attention(call: BiAttention) -> list[Tensor]:
    in_context = kept(call.context_mask, call.context, "bi_attention: context_mask").unsqueeze(2)  # [B,T,1]
    in_query = kept(call.query_mask, call.query, "bi_attention: query_mask").unsqueeze(1)  # [B,1,J]

    def zero_padded_rows(rows: Tensor) -> Tensor:
        return torch.where(in_context, rows, 0) if call.zero_padding else rows

    context, query = zero_padded_rows(call.context), torch.where(in_query.mT, call.query, 0)
    score_context = context if call.score_context is None else zero_padded_rows(call.score_context)
    score_query = query if call.score_query is None else torch.where(in_query.mT, call.score_query, 0)
    [scores] = trilinear_similarity(TrilinearSimilarity(score_context, score_query, call.weight, None))

    weights = masked_softmax(scores, in_query, 2)
    values = torch.where(in_context, context, 0)
    if call.mode == "max" and query.shape[1] > 0:
        row_max = torch.where(in_query, scores, -torch.inf).max(2, keepdim=True).values
        pool_weights = masked_softmax(row_max, in_context & in_query.any(2, keepdim=True), 1)
        q2c = (pool_weights.mT @ values).repeat(1, context.shape[1], 1)
    else:  # With no query positions, this gives zeros in either mode.
        q2c = weights @ (masked_softmax(scores, in_context, 1).mT @ values)
    c2q, q2c = zero_padded_rows(weights @ query), zero_padded_rows(q2c)

    outputs = [torch.cat([context, c2q, context * c2q, context * q2c], 2)] if call.concat else [c2q, q2c]
    return [*outputs, zero_padded_rows(weights)] if call.need_weights else outputs
