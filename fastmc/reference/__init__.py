"""Every op in plain PyTorch: the oracle for the kernels, and the route for second derivatives and `torch.func`.

Each function takes the fields of its call in `fastmc.backends.calls`, by name, with all floating
tensors in one dtype, and returns the op's list of outputs.
"""

from fastmc.reference.bi_attention import bi_attention
from fastmc.reference.dropout import dropout
from fastmc.reference.episodic_memory import episodic_memory
from fastmc.reference.gate_scores import gate_scores
from fastmc.reference.gated_gru import gated_gru
from fastmc.reference.masked_attention import masked_attention
from fastmc.reference.recurrent import recurrent
from fastmc.reference.trilinear_similarity import trilinear_similarity
from fastmc.reference.varlen_attn import varlen_attn

__all__ = [
    "bi_attention",
    "dropout",
    "episodic_memory",
    "gate_scores",
    "gated_gru",
    "masked_attention",
    "recurrent",
    "trilinear_similarity",
    "varlen_attn",
]
