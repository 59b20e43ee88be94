"""Every op's formula in plain PyTorch, written for clarity and not for speed.

The kernels are tested against these functions, which also serve second derivatives, `torch.func` and meta tensors.
Each takes the fields of its call in `fastmc.backends.calls` by name, with all floating tensors in one dtype, and
returns the op's list of outputs. `calls.py` gives the shapes.

Padding is replaced by zeros with `torch.where`, never by a product, so that a NaN in it reaches no result.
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
