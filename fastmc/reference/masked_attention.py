"""Scaled dot-product attention under any combination of masks: dropout(softmax(scale * Q K^T + bias)) V.

A query that may attend to no key gets zeros.
"""

import torch
from torch import Tensor

from fastmc.backends.calls import MaskedAttention
from fastmc.reference.dropout import drop_entries
from fastmc.reference.masks import band_mask, band_of, kept, masked_softmax


def masked_attention(call: MaskedAttention, dropout_rows: Tensor | None = None) -> list[Tensor]:
    query, key, value = call.query, call.key, call.value
    in_query = kept(call.query_mask, query, "masked_attention: query_mask", dim=2)
    in_key = kept(call.key_mask, key, "masked_attention: key_mask", dim=2)
    rows, columns = in_query[:, None, :, None], in_key[:, None, None, :]
    query, key, value = torch.where(rows, query, 0), torch.where(columns.mT, key, 0), torch.where(columns.mT, value, 0)
    if key.shape[1] != query.shape[1]:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))

    scores, allowed = query @ key.mT * call.scale, rows & columns
    if band := band_of(call.causal, call.align, call.window_left, call.window_right):
        allowed = allowed & band_mask(*band, query, key, in_query, in_key)
    if call.attn_mask is not None and call.attn_mask.is_floating_point():
        scores, allowed = scores + call.attn_mask, allowed & (call.attn_mask != -torch.inf)
    elif call.attn_mask is not None:
        allowed = allowed & call.attn_mask

    weights = masked_softmax(scores, allowed, 3)
    if call.seed is not None:
        weights = drop_entries(weights, call.dropout_p, call.seed, dropout_rows)
    return [weights @ value, weights] if call.need_weights else [weights @ value]
