"""Attention from a context to a query and back, as in BiDAF and QANet."""

from collections.abc import Iterator
from functools import partial
from typing import Literal, get_args, overload

from torch import Tensor

from fastmc import reference
from fastmc.backends import stock
from fastmc.backends.calls import BiAttention, BiAttentionMode
from fastmc.ops import cases
from fastmc.ops.trilinear_similarity import check_operands
from fastmc.runtime.arguments import Arguments, check_choice
from fastmc.runtime.planning import Op
from fastmc.runtime.record import Case, OpRecord

MODES = get_args(BiAttentionMode)


def _shapes(call: BiAttention) -> list[tuple[int, ...]]:
    batch, length, width = call.context.shape
    shapes: list[tuple[int, ...]] = [(batch, length, 4 * width)] if call.concat else [(batch, length, width)] * 2
    return [*shapes, (batch, length, call.query.shape[1])] if call.need_weights else shapes


def _flops(call: BiAttention) -> int:
    """Count the products for the scores and c2q, and for q2c: one pooled row in mode "max", or else two more."""
    columns = call.query.shape[1]
    return 2 * call.context.numel() * (2 * columns + 1 if call.mode == "max" else 4 * columns)


def _score_input(check: Arguments, name: str, x: Tensor, original: Tensor) -> Tensor:
    """Check a tensor that replaces `original` in the scores."""
    x = check.data_or_float32(name, x)
    return check.shaped(name, x, tuple(original.shape), "the shape of the tensor it stands in for")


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
        score_context=None if score_context is None else _score_input(check, "score_context", score_context, context),
        score_query=None if score_query is None else _score_input(check, "score_query", score_query, query),
        mode=mode,
        zero_padding=bool(zero_padding),
        concat=bool(concat),
        need_weights=bool(need_weights),
        autocast=check.autocast_name,
    )
    return call, check


def _cases() -> Iterator[Case]:
    for mode in MODES:
        yield Case(
            mode, partial(bi_attention, mode=mode, need_weights=True), (*cases.flow(), cases.mask(45), cases.mask(11))
        )


_OP = Op(
    OpRecord(
        "bi_attention",
        BiAttention,
        _build,
        reference=reference.bi_attention,
        stock=stock.bi_attention,
        exported=stock.bi_attention,
        cases=_cases,
        shapes=_shapes,
        flops=_flops,
    )
)


@overload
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
    concat: Literal[True] = True,
    need_weights: Literal[False] = False,
) -> Tensor: ...
@overload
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
    concat: Literal[True] = True,
    need_weights: Literal[True],
) -> tuple[Tensor, Tensor]: ...
@overload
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
    concat: Literal[False],
    need_weights: Literal[False] = False,
) -> tuple[Tensor, Tensor]: ...
@overload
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
    concat: Literal[False],
    need_weights: Literal[True],
) -> tuple[tuple[Tensor, Tensor], Tensor]: ...
@overload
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
    concat: Literal[True] = True,
    need_weights: bool,
) -> Tensor | tuple[Tensor, Tensor]: ...
@overload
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
) -> Tensor | tuple[Tensor, Tensor] | tuple[Tensor | tuple[Tensor, Tensor], Tensor]: ...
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
) -> Tensor | tuple[Tensor, Tensor] | tuple[Tensor | tuple[Tensor, Tensor], Tensor]:
    """Attend from a context to a query (c2q) and back (q2c), as BiDAF and QANet do.

    For a context `C` and a query `Q`, with each softmax taken over the kept positions:

        S   = trilinear_similarity(C, Q, weight)
        A   = softmax_j(S)
        c2q = A @ Q
        q2c = softmax_t(max_j(S)) @ C      # mode="max": the same for every context row
        q2c = A @ (softmax_t(S).T @ C)     # mode="coattention"

    Args:
        context: The context, `[B,T,D]`.
        query: The query, `[B,J,D]`.
        weight: The weights of the similarity for the context, the query and their product, in that order, `[3D]`.
        context_mask: Either a bool or integer `[B,T]` mask, where nonzero keeps a position, or integer lengths `[B]`.
        query_mask: The same for the query, `[B,J]` or `[B]`.
        mode: `"max"` for BiDAF, or `"coattention"` for QANet, CS224n and VSLNet.
        score_context: A tensor that replaces `context` in `S` only, `[B,T,D]`. Pass the context after dropout here,
            since that is where those models apply it.
        score_query: The same for `query`, `[B,J,D]`.
        zero_padding: Whether to skip the padded context rows and write zeros there, which is faster. By default they
            are computed like any other row, so they must be finite for the gradients to be finite.
        concat: Whether to return one concatenated tensor instead of the pair `(c2q, q2c)`.
        need_weights: Whether to return `A` as well.

    Returns:
        The concatenation `[C; c2q; C * c2q; C * q2c]`, `[B,T,4D]`. With `concat=False`, the pair `(c2q, q2c)`, each
        `[B,T,D]`. With `need_weights=True`, a pair of that result and `A`, `[B,T,J]`.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape, device or value.

    Example:
        >>> import torch
        >>> import fastmc
        >>> context, query, weight = torch.randn(2, 5, 4), torch.randn(2, 3, 4), torch.randn(12)
        >>> fastmc.bi_attention(context, query, weight, query_mask=torch.tensor([3, 1])).shape
        torch.Size([2, 5, 16])
        >>> (c2q, q2c), weights = fastmc.bi_attention(context, query, weight, concat=False, need_weights=True)
        >>> c2q.shape, weights.shape
        (torch.Size([2, 5, 4]), torch.Size([2, 5, 3]))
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
