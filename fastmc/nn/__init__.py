"""Modules built on the fused ops.

`GRU`, `LSTM`, `RNN`, their cells and `MultiheadAttention` replace torch's modules of the same names, and load the same
`state_dict`. To swap them into a model that already exists, use `fastmc.patch`.
"""

from fastmc.nn.bi_attention import BiAttention
from fastmc.nn.cells import GRUCell, LSTMCell, RNNCell
from fastmc.nn.episodic_memory import EpisodicMemory
from fastmc.nn.gated_gru import GatedGRU
from fastmc.nn.kv_cache import KVCache
from fastmc.nn.multihead_attention import MultiheadAttention
from fastmc.nn.recurrent import GRU, LSTM, RNN
from fastmc.nn.trilinear_similarity import TrilinearSimilarity

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "BiAttention",
    "EpisodicMemory",
    "GRUCell",
    "GatedGRU",
    "KVCache",
    "LSTMCell",
    "MultiheadAttention",
    "RNNCell",
    "TrilinearSimilarity",
]
