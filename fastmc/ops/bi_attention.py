"""`bi_attention`."""

from typing import Any

from torch import Tensor

from fastmc.backends.calls import BiAttention
from fastmc.ops.arguments import Arguments, check_choice
from fastmc.ops.fused import FusedOp
from fastmc.ops.trilinear_similarity import check_operands

MODES = ("max", "coattention")


def _shapes(call: BiAttention) -> list[tuple[int, ...]]:
    batch, length, width = call.context.shape
    shapes: list[tuple[int, ...]] = [(batch, length, 4 * width)] if call.concat else [(batch, length, width)] * 2
    return [*shapes, (batch, length, call.query.shape[1])] if call.need_weights else shapes


_OP = FusedOp("bi_attention", BiAttention, _shapes)


def _stand_in(check: Arguments, name: str, x: Tensor, original: Tensor) -> Tensor:
    return check.shaped(name, check.data(name, x), tuple(original.shape), "the shape of the tensor it stands in for")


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
    check = Arguments("bi_attention", "context", context)
    check_choice("bi_attention", "mode", mode, MODES)
    context, query, weight = check_operands(check, context, query, weight)
    batch, length, width = context.shape
    call = BiAttention(
        context,
        query,
        weight,
        check.padding("context_mask", context_mask, batch, length),
        check.padding("query_mask", query_mask, batch, query.shape[1]),
        None if score_context is None else _stand_in(check, "score_context", score_context, context),
        None if score_query is None else _stand_in(check, "score_query", score_query, query),
        mode,
        bool(zero_padding),
        bool(concat),
        bool(need_weights),
    )
    outputs = _OP(call, width)
    result = outputs[0] if concat else (outputs[0], outputs[1])
    return (result, outputs[-1]) if need_weights else result
