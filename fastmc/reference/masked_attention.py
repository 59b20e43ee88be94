"""Scaled dot-product attention under any combination of masks."""

import torch
from torch import Tensor

from fastmc.reference.dropout import dropout
from fastmc.reference.masks import causal_mask, kept, masked_softmax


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
) -> list[Tensor]:
    in_query = kept(query_mask, query, "masked_attention: query_mask", dim=2)
    in_key = kept(key_mask, key, "masked_attention: key_mask", dim=2)
    rows, columns = in_query[:, None, :, None], in_key[:, None, None, :]
    query, key, value = torch.where(rows, query, 0), torch.where(columns.mT, key, 0), torch.where(columns.mT, value, 0)
    if key.shape[1] != query.shape[1]:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))

    scores, allowed = query @ key.mT * scale, rows & columns
    if causal != "none":
        allowed = allowed & causal_mask(causal, query, key, in_query, in_key)
    if attn_mask is not None and attn_mask.is_floating_point():
        scores, allowed = scores + attn_mask, allowed & (attn_mask != -torch.inf)
    elif attn_mask is not None:
        allowed = allowed & attn_mask

    weights = masked_softmax(scores, allowed, 3)
    if seed is not None:
        weights = dropout(weights, dropout_p, seed)
    return [weights @ value, weights] if need_weights else [weights @ value]
