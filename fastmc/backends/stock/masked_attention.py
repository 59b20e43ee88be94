"""Attention on `scaled_dot_product_attention`, whose fused kernels store no scores."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmc import tracing
from fastmc.backends.calls import MaskedAttention
from fastmc.backends.stock.padding import flags, zeroed
from fastmc.reference.masks import band_mask, band_of, masked_softmax, unexpanded

_SDPA_CAUSAL = ("top_left", -1, 0)  # the band that SDPA's own flag gives


def _both(first: Tensor | None, second: Tensor) -> Tensor:
    return second if first is None else first & second


def _bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """A float mask in the dtype that SDPA needs. A large finite entry must not turn into one that hides."""
    if mask.dtype == dtype:
        return mask
    return torch.where(mask == -torch.inf, mask, mask.clamp(min=torch.finfo(dtype).min)).to(dtype)


def _product(left: Tensor, right: Tensor) -> Tensor:
    return tracing.dense(left) @ tracing.dense(right) if tracing.exporter() == "onnx" else left @ right


def masked_attention(call: MaskedAttention) -> list[Tensor]:
    query, key, value, scale = call.query, call.key, call.value, call.scale
    rows, columns, group = query.shape[2], key.shape[2], int(query.shape[1]) // max(1, int(key.shape[1]))
    any_size = tracing.is_recording()  # no shortcut may then rest on the example's lengths or strides
    in_onnx = any_size and tracing.exporter() == "onnx"
    kept_queries = flags(call.query_mask, query, "masked_attention: query_mask", dim=2)
    kept_keys = flags(call.key_mask, key, "masked_attention: key_mask", dim=2)

    # A weight of zero would not cancel a NaN in the padding.
    real_rows = None if kept_queries is None else kept_queries[:, None, :, None]
    allowed = None if kept_keys is None else kept_keys[:, None, None, :]
    real_keys = None if allowed is None else allowed.transpose(2, 3)
    query, key, value = zeroed(query, real_rows), zeroed(key, real_keys), zeroed(value, real_keys)
    # SDPA keeps a traced scale as a constant, and its kernels scale the -inf of hidden scores too.
    if isinstance(scale, Tensor) or scale <= 0:
        query, scale = query * scale, 1.0

    bias = call.attn_mask if call.attn_mask is None or any_size else unexpanded(call.attn_mask)
    if bias is not None and bias.dtype == torch.bool:
        allowed, bias = _both(allowed, bias), None
    fused = not call.need_weights and call.dropout_p < 1 and (any_size or (query.numel() > 0 and key.numel() > 0))
    unmasked = allowed is None and bias is None
    band = band_of(call.causal, call.align, call.window_left, call.window_right)
    if band == ("bottom_right", -1, 0) and kept_queries is None and kept_keys is None and not any_size:
        band = None if rows == 1 else _SDPA_CAUSAL if rows == columns else band
    # SDPA takes this flag or a mask, but not both.
    is_causal = fused and unmasked and band == _SDPA_CAUSAL and not in_onnx
    if band and not is_causal:
        allowed = _both(allowed, band_mask(*band, query, key, kept_queries, kept_keys))
    if bias is not None:
        bias = _bias(bias, query.dtype)
        allowed = _both(allowed, bias != -torch.inf)

    # On a GPU, only the kernels for half precision with no mask share keys between heads.
    # ONNX by tracing cannot translate the option at all.
    shares_keys = fused and not any_size and (query.is_cpu or (allowed is None and query.dtype.itemsize == 2))
    grouped = False
    if group > 1 and shares_keys:
        grouped = True
    elif group > 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)

    if not fused:
        scores = _product(query * scale, key.transpose(2, 3))
        scores = scores if bias is None else scores + bias
        weights = scores.softmax(3) if allowed is None else masked_softmax(scores, allowed, 3)
        weights = F.dropout(zeroed(weights, real_rows), call.dropout_p, call.dropout_p > 0)
        return [_product(weights, value), weights] if call.need_weights else [_product(weights, value)]

    mask = None
    if allowed is not None:
        # Kernels differ on a row with nothing to attend to. So it sees every key, and its result is dropped.
        sees_a_key = allowed.any(3, keepdim=True)
        real_rows = _both(real_rows, sees_a_key)
        hidden = torch.where(sees_a_key, -torch.inf, query.new_zeros(()))
        mask = torch.where(allowed, 0 if bias is None else bias, hidden)
        mask = mask if tracing.is_always(mask.shape[3] == columns) else mask.expand(-1, -1, -1, columns).contiguous()
    if in_onnx:  # SDPA would become these operators, but it fixes sizes of 1, and takes none that depend on values
        scores = _product(query * scale, key.transpose(2, 3))
        weights = F.dropout((scores if mask is None else scores + mask).softmax(3), call.dropout_p, call.dropout_p > 0)
        return [zeroed(_product(weights, value), real_rows)]
    output = F.scaled_dot_product_attention(
        query, key, value, mask, call.dropout_p, is_causal, scale=scale, enable_gqa=grouped
    )
    return [zeroed(output, real_rows)]
