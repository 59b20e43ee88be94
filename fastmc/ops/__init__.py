"""The six fused ops, which `fastmc` exports too."""

# Each op's file checks the op's arguments and builds its call: the record of those arguments that a backend receives.
# It also has the record (`runtime/record.py`) through which all ops share one path from there.

from fastmc.ops.bi_attention import bi_attention
from fastmc.ops.gated_gru import gated_gru
from fastmc.ops.masked_attention import masked_attention
from fastmc.ops.scan import scan
from fastmc.ops.trilinear_similarity import trilinear_similarity
from fastmc.ops.varlen_attn import varlen_attn

__all__ = ["bi_attention", "gated_gru", "masked_attention", "scan", "trilinear_similarity", "varlen_attn"]
