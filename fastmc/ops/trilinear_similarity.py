"""BiDAF's score for every pair of a context position and a query position."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fastmc import reference
from fastmc.backends import stock
from fastmc.backends.calls import TrilinearSimilarity
from fastmc.ops import cases
from fastmc.runtime.arguments import Arguments
from fastmc.runtime.planning import Op
from fastmc.runtime.record import Case, OpRecord


def check_operands(check: Arguments, context: Tensor, query: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Check the three tensors that this op shares with `bi_attention`."""
    context = check.sequence("context", context, "[B,T,D]", cast=False)
    query = check.sequence("query", query, "[B,J,D]", cast=False)
    batch, _, width = context.shape
    query_batch, length, query_width = query.shape
    if query_batch != batch or query_width != width:
        raise check.wrong_shape("query", query, (batch, length, width), "the same batch and width")
    return context, query, check.required("weight", weight, (3 * width,), "a block each for context, query and product")


def _build(
    context: Tensor, query: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[TrilinearSimilarity, Arguments]:
    check = Arguments("trilinear_similarity", "context", context)
    context, query, weight = check_operands(check, context, query, weight)
    if isinstance(bias, Tensor) and bias.dim() == 0:
        bias = check.convert("bias", bias, lambda bias: bias.unsqueeze(0))
    bias = check.optional("bias", bias, (1,), "one number for all scores")
    call = TrilinearSimilarity(context=context, query=query, weight=weight, bias=bias, autocast=check.autocast_name)
    return call, check


def _cases() -> Iterator[Case]:
    yield Case("", trilinear_similarity, (*cases.flow(), torch.randn(1)))


_OP = Op(
    OpRecord(
        "trilinear_similarity",
        TrilinearSimilarity,
        _build,
        reference=reference.trilinear_similarity,
        stock=stock.trilinear_similarity,
        exported=stock.trilinear_similarity,
        cases=_cases,
        shapes=lambda call: [(call.context.shape[0], call.context.shape[1], call.query.shape[1])],
        flops=lambda call: 2 * call.context.numel() * call.query.shape[1],
    )
)


def trilinear_similarity(context: Tensor, query: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute BiDAF's similarity score for every pair of a context position and a query position.

    For a context row `c` and a query row `q`, the score is `dot(weight, [c; q; c * q]) + bias`. The `[B,T,J,3D]` tensor
    of concatenated features is never built.

    Args:
        context: The context, `[B,T,D]`.
        query: The query, `[B,J,D]`.
        weight: The weights for `c`, `q` and `c * q`, in that order, `[3D]`.
        bias: A number to add to every score, as a tensor of shape `[1]` or `[]`.

    Returns:
        The scores, `[B,T,J]`.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape, device or value.

    Example:
        >>> import torch
        >>> import fastmc
        >>> context, query = torch.ones(2, 5, 4), torch.ones(2, 3, 4)
        >>> scores = fastmc.trilinear_similarity(context, query, torch.ones(12))
        >>> scores.shape, scores[0, 0, 0].item()
        (torch.Size([2, 5, 3]), 12.0)
    """
    return _OP(context, query, weight, bias)[0]
