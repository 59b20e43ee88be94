"""BiDAF's similarity of every context position c with every query position q: w . [c; q; c * q] + bias.

The sum is regrouped as c . (w_product * q + w_context) + w_query . q, which is one matrix product.
"""

from torch import Tensor

from fastmc.backends.calls import TrilinearSimilarity


def trilinear_similarity(call: TrilinearSimilarity) -> list[Tensor]:
    w_context, w_query, w_product = call.weight.reshape(3, call.context.shape[2])
    scores = call.context @ (call.query * w_product + w_context).mT + (call.query @ w_query).unsqueeze(1)
    return [scores if call.bias is None else scores + call.bias]
