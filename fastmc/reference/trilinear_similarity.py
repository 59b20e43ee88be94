"""BiDAF's similarity of every context position c with every query position q: w . [c; q; c * q] + bias.

The sum is regrouped as c . (w_product * q + w_context) + w_query . q, which is one matrix product.
"""

from torch import Tensor


def trilinear_similarity(context: Tensor, query: Tensor, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    w_context, w_query, w_product = weight.reshape(3, context.shape[2])
    scores = context @ (query * w_product + w_context).mT + (query @ w_query).unsqueeze(1)
    return [scores if bias is None else scores + bias]
