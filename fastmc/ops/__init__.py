"""The fused ops. Each file checks and normalises its op's arguments; `fused` does the rest."""

from fastmc.ops.bi_attention import bi_attention
from fastmc.ops.gated_gru import gated_gru
from fastmc.ops.masked_attention import masked_attention
from fastmc.ops.trilinear_similarity import trilinear_similarity

__all__ = ["bi_attention", "gated_gru", "masked_attention", "trilinear_similarity"]
