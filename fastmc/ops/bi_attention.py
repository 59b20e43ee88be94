"""Attention from a context to a query and back, as in BiDAF and QANet."""

from typing import Any, get_args

from torch import Tensor

from fastmc.backends.calls import BiAttention, BiAttentionMode
from fastmc.ops.arguments import Arguments, check_choice
from fastmc.ops.fused import FusedOp
from fastmc.ops.trilinear_similarity import check_operands

MODES = get_args(BiAttentionMode)


def _shapes(call: BiAttention) -> list[tuple[int, ...]]:
    batch, length, width = call.context.shape
    shapes: list[tuple[int, ...]] = [(batch, length, 4 * width)] if call.concat else [(batch, length, width)] * 2
    return [*shapes, (batch, length, call.query.shape[1])] if call.need_weights else shapes


def _flops(call: BiAttention) -> int:
    """The scores and c2q, then one pooled row for "max", or two more full products for "coattention"."""
    columns = call.query.shape[1]
    return 2 * call.context.numel() * (2 * columns + 1 if call.mode == "max" else 4 * columns)


def _stand_in(check: Arguments, name: str, x: Tensor, original: Tensor) -> Tensor:
    return check.shaped(name, check.uncast(name, x), tuple(original.shape), "the shape of the tensor it stands in for")


def _build(
    context: Tensor,
    query: Tensor,
    weight: Tensor,
    context_mask: Tensor | None,
    query_mask: Tensor | None,
    mode: BiAttentionMode,
    score_context: Tensor | None,
    score_query: Tensor | None,
    zero_padding: bool,
    concat: bool,
    need_weights: bool,
) -> tuple[BiAttention, Arguments]:
    check = Arguments("bi_attention", "context", context)
    check_choice("bi_attention", "mode", mode, MODES)
    context, query, weight = check_operands(check, context, query, weight)
    batch, length, _ = context.shape
    call = BiAttention(
        context=context,
        query=query,
        weight=weight,
        context_mask=check.padding("context_mask", context_mask, batch, length),
        query_mask=check.padding("query_mask", query_mask, batch, query.shape[1]),
        score_context=None if score_context is None else _stand_in(check, "score_context", score_context, context),
        score_query=None if score_query is None else _stand_in(check, "score_query", score_query, query),
        mode=mode,
        zero_padding=bool(zero_padding),
        concat=bool(concat),
        need_weights=bool(need_weights),
        autocast=check.autocast_name,
    )
    return call, check


_OP = FusedOp("bi_attention", BiAttention, _build, shapes=_shapes, flops=_flops)


def bi_attention(
    context: Tensor,
    query: Tensor,
    weight: Tensor,
    context_mask: Tensor | None = None,
    query_mask: Tensor | None = None,
    *,
    mode: str = "max",
    score_context: Tensor | None = None,
    score_query: Tensor | None = None,
    zero_padding: bool = False,
    concat: bool = True,
    need_weights: bool = False,
) -> Any:
    """Attention from context to query (c2q) and back (q2c) over their trilinear similarity.

    Args:
        context: [B,T,D].
        query: [B,J,D].
        weight: [3D], in the order context, query, product.
        context_mask: bool or integer [B,T], where nonzero keeps, or integer lengths [B].
        query_mask: the same for [B,J].
        mode: "max" is BiDAF's q2c; "coattention" is that of QANet, CS224n and VSLNet.
        score_context: replaces `context` in the scores alone, for dropout on their inputs.
        score_query: the same for `query`.
        zero_padding: write zeros in padded context rows instead of computing them.
        concat: return `[context; c2q; context*c2q; context*q2c]` instead of the pair.
        need_weights: also return the c2q weights.

    Returns:
        [B,T,4D], or `(c2q, q2c)` of [B,T,D] each without `concat`. With `need_weights`,
        `(that, weights [B,T,J])`.
    """
    outputs = _OP(
        context,
        query,
        weight,
        context_mask,
        query_mask,
        mode,
        score_context,
        score_query,
        zero_padding,
        concat,
        need_weights,
    )
    result = outputs[0] if concat else (outputs[0], outputs[1])
    return (result, outputs[-1]) if need_weights else result
