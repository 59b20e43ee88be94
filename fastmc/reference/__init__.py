"""Every op's formula in plain PyTorch, written for clarity and not for speed.

The kernels are tested against these functions, which also serve second derivatives, `torch.func` and meta tensors.
Each takes its call from `fastmc.backends.calls`, not packed and with all its floating tensors in one dtype, and returns
the list of outputs.

Padding is replaced by zeros with `torch.where`, never by a product, so that a NaN in it reaches no result.
"""

from fastmc.reference.bi_attention import bi_attention
from fastmc.reference.dropout import dropout
from fastmc.reference.episodic_memory import episodic_memory
from fastmc.reference.masked_attention import masked_attention
from fastmc.reference.recurrent import gated_gru, recurrent
from fastmc.reference.scan import scan
from fastmc.reference.trilinear_similarity import trilinear_similarity
from fastmc.reference.varlen_attn import varlen_attn

__all__ = [
    "bi_attention",
    "dropout",
    "episodic_memory",
    "gated_gru",
    "masked_attention",
    "recurrent",
    "scan",
    "trilinear_similarity",
    "varlen_attn",
]
