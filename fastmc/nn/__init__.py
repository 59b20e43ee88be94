"""Thin modules over the fused ops."""

from fastmc.nn.bi_attention import BiAttention
from fastmc.nn.episodic_memory import EpisodicMemory
from fastmc.nn.gated_gru import GatedGRU
from fastmc.nn.trilinear_similarity import TrilinearSimilarity

__all__ = ["BiAttention", "EpisodicMemory", "GatedGRU", "TrilinearSimilarity"]
