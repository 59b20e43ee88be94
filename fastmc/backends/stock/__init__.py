"""The "torch" backend: each op in stock torch's fastest form that keeps our rules for padding and empty rows.

A function takes its op's call and returns the list of outputs. It works in the call's dtype, and autograd
differentiates it. Dropout masks, repeatability and the rounding error are torch's.

`fastmc.exporting` records all but the recurrences as they are, so those keep to the rules in `fastmc.tracing`, and to
the operators that both ONNX exporters know: `transpose`, for instance, and not `mT`.
"""

from fastmc.backends.stock.bi_attention import bi_attention, trilinear_similarity
from fastmc.backends.stock.dropout import dropout
from fastmc.backends.stock.episodic_memory import episodic_memory
from fastmc.backends.stock.gated_gru import gated_gru
from fastmc.backends.stock.masked_attention import masked_attention
from fastmc.backends.stock.recurrent import recurrent, recurrent_stack
from fastmc.backends.stock.varlen_attn import varlen_attn

__all__ = [
    "bi_attention",
    "dropout",
    "episodic_memory",
    "gated_gru",
    "masked_attention",
    "recurrent",
    "recurrent_stack",
    "trilinear_similarity",
    "varlen_attn",
]
