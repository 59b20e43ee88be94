"""BiDAF's similarity of every context position with every query position."""

from torch import Tensor


def trilinear_similarity(context: Tensor, query: Tensor, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    on_context, on_query, on_product = weight.reshape(3, context.shape[2])
    scores = context @ (query * on_product + on_context).mT + (query @ on_query).unsqueeze(1)
    return [scores if bias is None else scores + bias]
