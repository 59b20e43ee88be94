"""Fused attention and recurrent kernels for PyTorch."""

from fastmc import models, nn, ops
from fastmc.adapters import patch
from fastmc.backends import use_backend
from fastmc.ops import bi_attention, gated_gru, masked_attention, trilinear_similarity, varlen_attn

__version__ = "0.1.0"

__all__ = [
    "bi_attention",
    "gated_gru",
    "masked_attention",
    "models",
    "nn",
    "ops",
    "patch",
    "trilinear_similarity",
    "use_backend",
    "varlen_attn",
]
