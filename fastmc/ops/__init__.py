"""The fused ops. Each op's file checks its arguments and builds its call; `planning` and `fused` do the rest."""

from fastmc.ops.bi_attention import bi_attention
from fastmc.ops.gated_gru import gated_gru
from fastmc.ops.masked_attention import masked_attention
from fastmc.ops.trilinear_similarity import trilinear_similarity
from fastmc.ops.varlen_attn import varlen_attn

__all__ = ["bi_attention", "gated_gru", "masked_attention", "trilinear_similarity", "varlen_attn"]
