"""The "torch" backend: each op in stock PyTorch's fastest form that obeys our rules for padding and empty rows.

Each function takes its op's call and returns the list of outputs. It computes in the call's dtype, and autograd
differentiates it. The dropout masks, the repeatability and the rounding error are torch's own. `fastmc.reference` has
the formulas.

`fastmc.exporting` records these functions unchanged, except for the recurrences. They must therefore follow the rules
in `fastmc.tracing`, and use only operators that both ONNX exporters know: `transpose`, for instance, and not `mT`.
"""

from fastmc.backends.stock.bi_attention import bi_attention, trilinear_similarity
from fastmc.backends.stock.dropout import dropout
from fastmc.backends.stock.episodic_memory import episodic_memory
from fastmc.backends.stock.gated_gru import gated_gru
from fastmc.backends.stock.masked_attention import masked_attention
from fastmc.backends.stock.recurrent import recurrent
from fastmc.backends.stock.varlen_attn import varlen_attn

TAKES_STACKS = True

__all__ = [
    "bi_attention",
    "dropout",
    "episodic_memory",
    "gated_gru",
    "masked_attention",
    "recurrent",
    "trilinear_similarity",
    "varlen_attn",
]
