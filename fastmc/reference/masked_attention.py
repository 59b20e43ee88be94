"""Scaled dot-product attention under any combination of masks: dropout(softmax(scale * Q K^T + bias)) V.

A query that may attend to no key gets zeros.
"""

import torch
from torch import Tensor

from fastmc.reference.dropout import drop_entries
from fastmc.reference.masks import band_mask, band_of, kept, masked_softmax


def masked_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    key_mask: Tensor | None,
    query_mask: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    scale: float,
    causal: str,
    need_weights: bool,
    align: str,
    window_left: int,
    window_right: int,
    dropout_rows: Tensor | None = None,
) -> list[Tensor]:
    in_query = kept(query_mask, query, "masked_attention: query_mask", dim=2)
    in_key = kept(key_mask, key, "masked_attention: key_mask", dim=2)
    rows, columns = in_query[:, None, :, None], in_key[:, None, None, :]
    query, key, value = torch.where(rows, query, 0), torch.where(columns.mT, key, 0), torch.where(columns.mT, value, 0)
    if key.shape[1] != query.shape[1]:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))

    scores, allowed = query @ key.mT * scale, rows & columns
    if band := band_of(causal, align, window_left, window_right):
        allowed = allowed & band_mask(*band, query, key, in_query, in_key)
    if attn_mask is not None and attn_mask.is_floating_point():
        scores, allowed = scores + attn_mask, allowed & (attn_mask != -torch.inf)
    elif attn_mask is not None:
        allowed = allowed & attn_mask

    weights = masked_softmax(scores, allowed, 3)
    if seed is not None:
        weights = drop_entries(weights, dropout_p, seed, dropout_rows)
    return [weights @ value, weights] if need_weights else [weights @ value]
