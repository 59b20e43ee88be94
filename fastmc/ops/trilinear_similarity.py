"""BiDAF's score for every pair of a context position and a query position."""

from torch import Tensor

from fastmc.backends.calls import TrilinearSimilarity
from fastmc.ops.arguments import Arguments
from fastmc.ops.fused import FusedOp


def check_operands(check: Arguments, context: Tensor, query: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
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


_OP = FusedOp(
    "trilinear_similarity",
    TrilinearSimilarity,
    _build,
    shapes=lambda call: [(call.context.shape[0], call.context.shape[1], call.query.shape[1])],
    flops=lambda call: 2 * call.context.numel() * call.query.shape[1],
)


def trilinear_similarity(context: Tensor, query: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`weight . [c; q; c*q] + bias` for every context row `c` and query row `q`.

    Args:
        context: [B,T,D].
        query: [B,J,D].
        weight: [3D], in the order context, query, product.
        bias: one element.

    Returns:
        Scores [B,T,J].
    """
    return _OP(context, query, weight, bias)[0]
