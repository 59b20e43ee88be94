"""The five fused ops, which `fastmc` exports too."""

# Each op's file checks the op's arguments and builds its call: the record of those arguments that a backend receives.
# From there all ops share one path. `planning.py` chooses a backend and caches the outcome, and `fused.py` runs the
# call with autograd.

from fastmc.ops.bi_attention import bi_attention
from fastmc.ops.gated_gru import gated_gru
from fastmc.ops.masked_attention import masked_attention
from fastmc.ops.trilinear_similarity import trilinear_similarity
from fastmc.ops.varlen_attn import varlen_attn

__all__ = ["bi_attention", "gated_gru", "masked_attention", "trilinear_similarity", "varlen_attn"]
