"""Masked attention through torch's `scaled_dot_product_attention` (SDPA), whose fused kernels store no scores.

All the call's masks are merged into one. Where SDPA cannot serve, as when the weights are needed, plain matrix
products and a softmax do.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmc import tracing
from fastmc.backends.calls import MaskedAttention
from fastmc.backends.stock.padding import flags, zeroed
from fastmc.reference.masks import band_mask, band_of, masked_softmax, unexpanded

# Two results of `band_of`, as (align, left, right). The first is what SDPA's `is_causal` means.
_SDPA_CAUSAL = ("top_left", -1, 0)
_BOTTOM_RIGHT_CAUSAL = ("bottom_right", -1, 0)


def _and(first: Tensor | None, second: Tensor) -> Tensor:
    return second if first is None else first & second


def _bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast a float mask to SDPA's dtype. A large negative entry must not overflow to -inf, which would hide its key."""
    if mask.dtype == dtype:
        return mask
    return torch.where(mask == -torch.inf, mask, mask.clamp(min=torch.finfo(dtype).min)).to(dtype)


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    return tracing.dense(left) @ tracing.dense(right) if tracing.exporter() == "onnx" else left @ right


def _with_key_padding(call: MaskedAttention, kept_keys: Tensor) -> Tensor:
    """Attend with no mask but the keys' padding, in as few launches as torch's own module needs for that.

    A sample without keys is given zeros for its queries, keys and values, and sees them all, so it comes out as zeros.
    """
    has_keys = kept_keys.any(1, keepdim=True)
    # This is 1 at a hidden key, and 0 elsewhere. It also replaces the padding, since a scalar would cost a launch.
    hidden = torch.ne(kept_keys, has_keys, out=call.query.new_empty(kept_keys.shape))
    query = torch.where(has_keys[:, None, :, None], call.query, hidden[:, None, :1, None])
    key, value = (torch.where(kept_keys[:, None, :, None], x, hidden[:, None, :, None]) for x in (call.key, call.value))
    mask = torch.xlogy(hidden, torch.zeros((), device="cpu"))[:, None, None, :]  # -inf for 1, and 0 for 0
    return F.scaled_dot_product_attention(query, key, value, mask, call.dropout_p, scale=call.scale)


def masked_attention(call: MaskedAttention) -> list[Tensor]:
    query, key, value, scale = call.query, call.key, call.value, call.scale
    rows, columns, group = query.shape[2], key.shape[2], int(query.shape[1]) // max(1, int(key.shape[1]))
    recording = tracing.is_recording()  # If so, no shortcut may depend on the example's lengths or strides.
    in_onnx = recording and tracing.exporter() == "onnx"
    kept_queries = flags(call.query_mask, query, "masked_attention: query_mask", dim=2)
    kept_keys = flags(call.key_mask, key, "masked_attention: key_mask", dim=2)
    use_sdpa = not call.need_weights and call.dropout_p < 1 and (recording or (query.numel() > 0 and key.numel() > 0))
    band = band_of(call.causal, call.align, call.window_left, call.window_right)
    is_simple = use_sdpa and not recording and not torch.compiler.is_compiling() and group == 1 and scale > 0
    if is_simple and kept_keys is not None and kept_queries is None and call.attn_mask is None and not band:
        return [_with_key_padding(call, kept_keys)]

    # The padding is zeroed, since an attention weight of zero would not cancel a NaN in it.
    kept_rows = None if kept_queries is None else kept_queries[:, None, :, None]
    allowed = None if kept_keys is None else kept_keys[:, None, None, :]
    kept_key_rows = None if allowed is None else allowed.transpose(2, 3)
    query, key, value = zeroed(query, kept_rows), zeroed(key, kept_key_rows), zeroed(value, kept_key_rows)
    # SDPA would freeze a traced scale as a constant. Its kernels also scale the -inf of masked scores, which only a
    # positive scale leaves unchanged.
    if isinstance(scale, Tensor) or scale <= 0:
        query, scale = query * scale, 1.0

    bias = call.attn_mask if call.attn_mask is None or recording else unexpanded(call.attn_mask)
    if bias is not None and bias.dtype == torch.bool:
        allowed, bias = _and(allowed, bias), None
    unmasked = allowed is None and bias is None
    if band == _BOTTOM_RIGHT_CAUSAL and kept_queries is None and kept_keys is None and not recording:
        if rows == 1:  # A single query sees every key.
            band = None
        elif rows == columns:  # The two alignments agree.
            band = _SDPA_CAUSAL
    # SDPA takes this flag or a mask, but not both.
    is_causal = use_sdpa and unmasked and band == _SDPA_CAUSAL and not in_onnx
    if band and not is_causal:
        allowed = _and(allowed, band_mask(*band, query, key, kept_queries, kept_keys))
    if bias is not None:
        bias = _bias(bias, query.dtype)
        allowed = _and(allowed, bias != -torch.inf)

    # On a GPU, only SDPA's kernels for half precision without a mask support `enable_gqa`, and the tracing ONNX
    # exporter cannot translate it at all. In those cases the keys and values are repeated for each query head.
    supports_gqa = use_sdpa and not recording and (query.is_cpu or (allowed is None and query.dtype.itemsize == 2))
    enable_gqa = False
    if group > 1 and supports_gqa:
        enable_gqa = True
    elif group > 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)

    if not use_sdpa:
        scores = _matmul(query * scale, key.transpose(2, 3))
        scores = scores if bias is None else scores + bias
        weights = scores.softmax(3) if allowed is None else masked_softmax(scores, allowed, 3)
        weights = F.dropout(zeroed(weights, kept_rows), call.dropout_p, call.dropout_p > 0)
        return [_matmul(weights, value), weights] if call.need_weights else [_matmul(weights, value)]

    mask = None
    if allowed is not None:
        # SDPA's kernels disagree on a query with no key to attend to. Such a query is therefore allowed every key,
        # and its output is zeroed afterwards.
        sees_a_key = allowed.any(3, keepdim=True)
        kept_rows = _and(kept_rows, sees_a_key)
        masked_value = torch.where(sees_a_key, -torch.inf, query.new_zeros(()))
        mask = torch.where(allowed, 0 if bias is None else bias, masked_value)
        mask = mask if tracing.is_always(mask.shape[3] == columns) else mask.expand(-1, -1, -1, columns).contiguous()
    if in_onnx:
        # The exporter would turn SDPA into these same operators. But it would freeze any size that is 1 in the
        # example, and it rejects sizes that depend on a tensor's values.
        scores = _matmul(query * scale, key.transpose(2, 3))
        weights = F.dropout((scores if mask is None else scores + mask).softmax(3), call.dropout_p, call.dropout_p > 0)
        return [zeroed(_matmul(weights, value), kept_rows)]
    output = F.scaled_dot_product_attention(
        query, key, value, mask, call.dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )
    return [zeroed(output, kept_rows)]
