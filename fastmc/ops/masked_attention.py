"""Scaled dot-product attention with padding masks."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Literal, overload

import torch
from torch import Tensor

from fastmc import reference, tracing
from fastmc.backends import stock
from fastmc.backends.calls import Align, MaskedAttention
from fastmc.ops import cases
from fastmc.ops.sdpa_forms import LeadingDimensions, broadcasts, causal_bias_as_options
from fastmc.runtime.arguments import Arguments, as_number, check_choice, check_probability, check_window
from fastmc.runtime.layouts import layout_like
from fastmc.runtime.planning import Op
from fastmc.runtime.record import Case, OpRecord

ALIGNMENTS = ("top_left", "bottom_right")


def _shapes(call: MaskedAttention) -> list[tuple[int, ...]]:
    batch, heads, rows, _ = call.query.shape
    output = (batch, heads, rows, call.value.shape[3])
    return [output, (batch, heads, rows, call.key.shape[2])] if call.need_weights else [output]


def _flops(call: MaskedAttention) -> int:
    batch, heads, rows, width = call.query.shape
    return 2 * batch * heads * rows * call.key.shape[2] * (width + call.value.shape[3])


def _is_fused_in_torch(call: MaskedAttention) -> bool:
    """Whether the call is one that SDPA takes as it is."""
    has_extras = call.key_mask is not None or call.query_mask is not None or call.need_weights
    return not has_extras and call.window_left < 0 and call.window_right < 0 and call.causal != "bottom_right"


def _check_sizes(check: Arguments, query: Tensor, key: Tensor, value: Tensor) -> None:
    query_shape, key_shape, value_shape = query.shape, key.shape, value.shape
    if query_shape[-1] == 0:
        raise ValueError(f"masked_attention: query has shape {tuple(query.shape)}, but must be at least 1 wide")
    if key_shape[-1] != query_shape[-1]:
        raise check.wrong_shape("key", key, f"a last dimension of {query.shape[-1]}", "the query's width")
    if value_shape[-2] != key_shape[-2] or value_shape[-1] == 0:
        raise ValueError(
            f"masked_attention: value has shape {tuple(value.shape)}, but key {tuple(key.shape)} needs "
            f"{key.shape[-2]} rows, at least 1 wide: one value for each key"
        )


def _broadcast(
    check: Arguments, query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Broadcast 4-D operands to one batch size, with one head count for key and value that divides the query's."""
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
        _expand_batch_and_heads(check, "query", query, batch, heads),
        _expand_batch_and_heads(check, "key", key, batch, key_heads),
        _expand_batch_and_heads(check, "value", value, batch, key_heads),
    )


def _expand_batch_and_heads(check: Arguments, name: str, x: Tensor, batch: int, heads: int) -> Tensor:
    """Repeat the samples and heads of `x` up to the given counts. Only grouped heads need a copy."""
    if x.shape[1] not in (1, heads):
        x = check.convert(name, x, lambda x: x.repeat_interleave(heads // x.shape[1], 1))
    return x if x.shape[:2] == (batch, heads) else check.convert(name, x, lambda x: x.expand(batch, heads, -1, -1))


def _add_head_dim(x: Tensor) -> Tensor:
    return x.unsqueeze(1)


def _remove_head_dim(y: Tensor) -> Tensor:
    """Remove the head dimension that a 3-D call was given.

    Callers may change SDPA's 3-D result in place, so this result must be neither a view nor a tensor that backward
    reads.
    """
    in_graph = torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined]
    return y.squeeze(1).clone() if y.requires_grad or in_graph else y.squeeze_(1)


def _expand_attn_mask(check: Arguments, mask: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Check `attn_mask`, and expand it to the scores' shape. Autograd sums its gradient back to its own shape."""
    check.tensor("attn_mask", mask)
    if mask.dtype not in (torch.bool, torch.float32):
        if not mask.is_floating_point():
            raise TypeError(f"masked_attention: attn_mask has dtype {mask.dtype}, but must be bool or floating")
        mask = check.mixed("attn_mask", mask)
    trailing = zip(reversed(mask.shape), reversed(shape), strict=False)
    if mask.dim() > len(shape) or not all(broadcasts(have, need) for have, need in trailing):
        raise check.wrong_shape("attn_mask", mask, f"one that broadcasts to {shape}", "an entry for each score")
    if tracing.exporter():  # the exported operators broadcast the mask, while ONNX would copy an expanded one
        return mask[(None,) * (len(shape) - mask.dim())]
    # Comparing the shapes as tuples would make torch.export refuse any input whose batch size equals a length.
    sizes = zip(mask.shape, shape, strict=False)
    if mask.dim() == len(shape) and all(tracing.is_always(have == need) for have, need in sizes):
        return mask
    return check.convert("attn_mask", mask, lambda mask: mask.expand(shape))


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
        query = check.convert("query", query, _add_head_dim)
        key, value = check.convert("key", key, _add_head_dim), check.convert("value", value, _add_head_dim)
    (batch, heads, rows, width), (key_batch, key_heads, columns, _) = query.shape, key.shape
    value_batch, value_heads, _, _ = value.shape
    if key_batch != batch or value_batch != batch or key_heads != heads or value_heads != heads:
        query, key, value = _broadcast(check, query, key, value, enable_gqa)
        batch, heads = query.shape[:2]
    if attn_mask is not None:
        attn_mask = _expand_attn_mask(
            check, attn_mask, (batch, rows, columns) if one_head else (batch, heads, rows, columns)
        )
        attn_mask = check.convert("attn_mask", attn_mask, _add_head_dim) if one_head else attn_mask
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


def _cases() -> Iterator[Case]:
    def causal(keep: Tensor, *args: Any, **options: Any) -> Any:
        return partial(masked_attention, is_causal=True, key_mask=keep)(*args, **options)

    (query, key, value), keep = torch.randn(3, 4, 2, 70, 32), cases.mask(70)
    yield Case("dropout", causal, (keep, query, key, value, torch.randn(70, 70), 0.1))
    yield Case("decode", partial(causal, align="bottom_right"), (keep, query[:, :, :1], key, value))
    yield Case("window", partial(causal, window_size=(20, 0)), (keep, query, key, value))


_OP = Op(
    OpRecord(
        "masked_attention",
        MaskedAttention,
        _build,
        reference=reference.masked_attention,
        stock=stock.masked_attention,
        exported=stock.masked_attention,
        cases=_cases,
        shapes=_shapes,
        flops=_flops,
        first_layout=lambda call, shape: layout_like(call.query, shape),
        is_fused_in_torch=_is_fused_in_torch,
        # With dropout the reference cannot supply a second derivative, as it would draw a different mask from SDPA's.
        needs_second_order=lambda call: not call.need_weights and call.dropout_p == 0,
    )
)


@overload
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
    need_weights: Literal[False] = False,
    window_size: Sequence[int] = (-1, -1),
) -> Tensor: ...
@overload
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
    need_weights: Literal[True],
    window_size: Sequence[int] = (-1, -1),
) -> tuple[Tensor, Tensor]: ...
@overload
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
    need_weights: bool,
    window_size: Sequence[int] = (-1, -1),
) -> Tensor | tuple[Tensor, Tensor]: ...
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
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute scaled dot-product attention, with padding masks and sliding windows.

        output = dropout(softmax(scale * query @ key.T + attn_mask)) @ value

    A call to `torch.nn.functional.scaled_dot_product_attention` works unchanged. All the masks combine: a query sees a
    key only if each of them allows it. A query that sees no key gives zeros.

    Args:
        query: The queries, `[...,L,d]`, usually `[B,heads,L,d]`. The leading dimensions of the query, key and value
            broadcast, and the first of them is the batch.
        key: The keys, `[...,S,d]`.
        value: The values, `[...,S,dv]`.
        attn_mask: A mask that broadcasts to the scores, `[...,L,S]`. In a bool mask, True lets a query see a key. A
            float mask is added to the scores. A `torch.nn.attention.bias.CausalBias` is accepted too.
        dropout_p: The probability of dropping each attention weight. As in torch, it applies whenever it is above 0, so
            pass 0 outside training.
        is_causal: Whether to hide the keys that come after the diagonal that `align` selects.
        scale: The factor that multiplies the scores. The default is `d ** -0.5`.
        enable_gqa: Whether groups of query heads may share one key and value head (grouped-query attention).
        key_mask: Either a bool or integer `[B,S]` mask, where nonzero keeps a position, or integer lengths `[B]`. The
            kernels skip padding, so this is faster than the same `attn_mask`.
        query_mask: The same for the queries, `[B,L]` or `[B]`. A padded query gives zeros.
        align: The diagonal for `is_causal` and `window_size`. `"top_left"` lines up query `i` with key `i`.
            `"bottom_right"` lines up each sample's last kept query with its last kept key, as decoding needs.
        need_weights: Whether to return the attention weights as well.
        window_size: A pair `(left, right)`. A query sees the keys from `left` before its diagonal to `right` after it.
            A side of -1 has no limit.

    Returns:
        The output, `[...,L,dv]`. With `need_weights=True`, the pair `(output, weights)`, where `weights` is `[...,L,S]`
        and has had dropout applied.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape, device or value.

    Example:
        >>> import torch
        >>> import fastmc
        >>> query, key, value = torch.zeros(1, 1, 2, 8), torch.randn(1, 1, 4, 8), torch.randn(1, 1, 4, 8)
        >>> output, weights = fastmc.masked_attention(query, key, value, key_mask=torch.tensor([2]), need_weights=True)
        >>> output.shape
        torch.Size([1, 1, 2, 8])
        >>> weights[0, 0, 0]  # The last two keys are padding.
        tensor([0.5000, 0.5000, 0.0000, 0.0000])
    """
    leading = LeadingDimensions.unless_standard(query, key, value, enable_gqa)
    window = tuple(window_size) if isinstance(window_size, list) else window_size  # a signature cannot hold a list
    # The class is recognised by its name, because importing it would import Dynamo, which is slow.
    if attn_mask is not None and type(attn_mask).__name__ == "CausalBias":
        has_padding = key_mask is not None or query_mask is not None
        has_diagonal = is_causal or window != (-1, -1)
        attn_mask, diagonal = causal_bias_as_options(attn_mask, query, key, has_padding, has_diagonal)
        is_causal, align = (True, diagonal) if diagonal else (is_causal, align)
    if leading:
        query, key, value, attn_mask = leading.merge_operands(query, key, value, attn_mask)
        key_mask, query_mask = leading.with_batch(key_mask), leading.with_batch(query_mask)
    options = dropout_p, is_causal, scale, enable_gqa, key_mask, query_mask, align, need_weights, window
    outputs = _OP(query, key, value, attn_mask, *options)
    if leading:
        outputs = [leading.restore(y) for y in outputs]
    elif query.dim() == 3:
        outputs = [_remove_head_dim(y) for y in outputs]
    return (outputs[0], outputs[1]) if need_weights else outputs[0]
