"""Scaled dot-product attention with padding masks."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastmc import tracing
from fastmc.backends.calls import Align, MaskedAttention
from fastmc.ops.arguments import Arguments, as_number, check_choice, check_probability, check_window
from fastmc.ops.fused import FusedOp
from fastmc.ops.sdpa_forms import LeadingDimensions, broadcasts, causal_bias_as_options

ALIGNMENTS = ("top_left", "bottom_right")


def _shapes(call: MaskedAttention) -> list[tuple[int, ...]]:
    batch, heads, rows, _ = call.query.shape
    output = (batch, heads, rows, call.value.shape[3])
    return [output, (batch, heads, rows, call.key.shape[2])] if call.need_weights else [output]


def _flops(call: MaskedAttention) -> int:
    batch, heads, rows, width = call.query.shape
    return 2 * batch * heads * rows * call.key.shape[2] * (width + call.value.shape[3])


def _check_sizes(check: Arguments, query: Tensor, key: Tensor, value: Tensor) -> None:
    queries, keys, values = query.shape, key.shape, value.shape
    if queries[-1] == 0:
        raise ValueError(f"masked_attention: query has shape {tuple(query.shape)}, but must be at least 1 wide")
    if keys[-1] != queries[-1]:
        raise check.wrong_shape("key", key, f"a last dimension of {query.shape[-1]}", "the query's width")
    if values[-2] != keys[-2] or values[-1] == 0:
        raise ValueError(
            f"masked_attention: value has shape {tuple(value.shape)}, but key {tuple(key.shape)} needs "
            f"{key.shape[-2]} rows, at least 1 wide: one value for each key"
        )


def _broadcast(
    check: Arguments, query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """4-D operands with one batch size, and key and value heads that are equal and divide the query's."""
    batch, heads = query.shape[:2]
    for name, x in (("key", key), ("value", value)):
        if not broadcasts(x.shape[0], batch):
            if batch != 1:
                raise ValueError(f"masked_attention: {name} has a batch of {x.shape[0]}, but must have {batch} or 1")
            batch = x.shape[0]
        grouped = enable_gqa and x.shape[1] > 0 and heads % x.shape[1] == 0
        if x.shape[1] not in (1, heads) and not grouped and (heads != 1 or enable_gqa):
            expected = f"a divisor of {heads}" if enable_gqa else f"{heads} or 1 unless enable_gqa is set"
            raise ValueError(f"masked_attention: {name} has {x.shape[1]} heads, but must have {expected}")
        heads = x.shape[1] if heads == 1 else heads
    key_heads = key.shape[1] if key.shape[1] == value.shape[1] else heads
    return (
        _spread(check, "query", query, batch, heads),
        _spread(check, "key", key, batch, key_heads),
        _spread(check, "value", value, batch, key_heads),
    )


def _spread(check: Arguments, name: str, x: Tensor, batch: int, heads: int) -> Tensor:
    """`x` with its samples and heads repeated to the given counts."""
    if x.shape[1] not in (1, heads):
        x = check.convert(name, x, lambda x: x.repeat_interleave(heads // x.shape[1], 1))
    return x if x.shape[:2] == (batch, heads) else check.convert(name, x, lambda x: x.expand(batch, heads, -1, -1))


def _with_heads(x: Tensor) -> Tensor:
    return x.unsqueeze(1)


def _without_heads(y: Tensor) -> Tensor:
    """Never a view, nor a tensor that backward reads: SDPA's 3-D result may be changed in place."""
    in_graph = torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined]
    return y.squeeze(1).clone() if y.requires_grad or in_graph else y.squeeze_(1)


def _full_mask(check: Arguments, mask: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`attn_mask` expanded to the scores' shape. Autograd sums its gradient back."""
    check.tensor("attn_mask", mask)
    if mask.dtype not in (torch.bool, torch.float32):
        if not mask.is_floating_point():
            raise TypeError(f"masked_attention: attn_mask has dtype {mask.dtype}, but must be bool or floating")
        mask = check.mixed("attn_mask", mask)
    trailing = zip(reversed(mask.shape), reversed(shape), strict=False)
    if mask.dim() > len(shape) or not all(broadcasts(have, need) for have, need in trailing):
        raise check.wrong_shape("attn_mask", mask, f"one that broadcasts to {shape}", "an entry for each score")
    if tracing.exporter():  # standard operators broadcast it, and an expanded one would be a copy in ONNX
        return mask[(None,) * (len(shape) - mask.dim())]
    return mask if mask.shape == shape else check.convert("attn_mask", mask, lambda mask: mask.expand(shape))


def _build(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    key_mask: Tensor | None,
    query_mask: Tensor | None,
    align: Align,
    need_weights: bool,
    window_size: Sequence[int],
) -> tuple[MaskedAttention, Arguments]:
    check = Arguments("masked_attention", "query", query)
    check_choice("masked_attention", "align", align, ALIGNMENTS)
    dropout_p = check_probability("masked_attention", "dropout_p", dropout_p)
    if scale is not None:
        scale = as_number("masked_attention", "scale", scale, "a number or None")
    query, key, value = check.data("query", query), check.data("key", key), check.data("value", value)
    _check_sizes(check, query, key, value)
    one_head = query.dim() == 3
    if one_head:
        query = check.convert("query", query, _with_heads)
        key, value = check.convert("key", key, _with_heads), check.convert("value", value, _with_heads)
    (batch, heads, rows, width), (key_batch, key_heads, columns, _) = query.shape, key.shape
    value_batch, value_heads, _, _ = value.shape
    if key_batch != batch or value_batch != batch or key_heads != heads or value_heads != heads:
        query, key, value = _broadcast(check, query, key, value, enable_gqa)
        batch, heads = query.shape[:2]
    if attn_mask is not None:
        attn_mask = _full_mask(check, attn_mask, (batch, rows, columns) if one_head else (batch, heads, rows, columns))
        attn_mask = check.convert("attn_mask", attn_mask, _with_heads) if one_head else attn_mask
    window_left, window_right = check_window("masked_attention", window_size)
    call = MaskedAttention(
        query=query,
        key=key,
        value=value,
        attn_mask=attn_mask,
        key_mask=check.padding("key_mask", key_mask, batch, columns),
        query_mask=check.padding("query_mask", query_mask, batch, rows),
        seed=check.seed(dropout_p),
        dropout_p=dropout_p,
        scale=1 / math.sqrt(width) if scale is None else scale,
        causal=align if is_causal else "none",
        need_weights=bool(need_weights),
        align=align,
        window_left=window_left,
        window_right=window_right,
    )
    return call, check


_OP = FusedOp(
    "masked_attention",
    MaskedAttention,
    _build,
    shapes=_shapes,
    flops=_flops,
    follow_layout=True,
    # With dropout, the reference would draw another mask than SDPA did.
    needs_second_order=lambda call: not call.need_weights and call.dropout_p == 0,
)


def masked_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    key_mask: Tensor | None = None,
    query_mask: Tensor | None = None,
    align: str = "top_left",
    need_weights: bool = False,
    window_size: Sequence[int] = (-1, -1),
) -> Any:
    """`F.scaled_dot_product_attention` with padding masks. All masks combine.

    Args:
        query: [...,L,d], usually [B,heads,L,d]. The leading dimensions broadcast, and the first is the batch.
        key: [...,S,d].
        value: [...,S,dv].
        attn_mask: bool, where True attends, or floats to add; broadcasts to the scores. Or a `CausalBias`.
        dropout_p: the share of weights to drop.
        is_causal: hide later keys.
        scale: multiplies the scores; `d ** -0.5` by default.
        enable_gqa: let groups of query heads share a key and value head.
        key_mask: bool or integer [B,S], where nonzero keeps, or integer lengths [B].
        query_mask: the same for [B,L]. Padded queries give zeros.
        align: "bottom_right" lines up each sample's last kept query with its last kept key.
        need_weights: also return the weights, after dropout.
        window_size: query i sees keys i - left to i + right, counted from the diagonal that `align` gives.
            -1 is no limit.

    Returns:
        [...,L,dv], or `(that, weights [...,L,S])`.
    """
    leading = LeadingDimensions.unless_standard(query, key, value, enable_gqa)
    window = tuple(window_size) if isinstance(window_size, list) else window_size  # a list has no signature
    if attn_mask is not None and type(attn_mask).__name__ == "CausalBias":  # importing the class would import Dynamo
        has_padding, has_band = key_mask is not None or query_mask is not None, is_causal or window != (-1, -1)
        attn_mask, diagonal = causal_bias_as_options(attn_mask, query, key, has_padding, has_band)
        is_causal, align = (True, diagonal) if diagonal else (is_causal, align)
    if leading:
        query, key, value, attn_mask = leading.merge_operands(query, key, value, attn_mask)
        key_mask, query_mask = leading.with_batch(key_mask), leading.with_batch(query_mask)
    options = dropout_p, is_causal, scale, enable_gqa, key_mask, query_mask, align, need_weights, window
    outputs = _OP(query, key, value, attn_mask, *options)
    if leading:
        outputs = [leading.restore(y) for y in outputs]
    elif query.dim() == 3:
        outputs = [_without_heads(y) for y in outputs]
    return (outputs[0], outputs[1]) if need_weights else outputs[0]
