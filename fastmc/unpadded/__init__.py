"""Internal building blocks that run Transformer layers on a batch's kept positions alone, for `patch` and the models.

A stack gathers those positions once, into a tensor with one *row* for each. Linear layers, norms and dropout treat each
row independently, so only attention needs to know where a sample ends. The stack's result is scattered back once, with
zeros in the padding.
"""

from fastmc.unpadded.attention import RowAttention, attention_obstacle, multihead
from fastmc.unpadded.dropout import dropped
from fastmc.unpadded.rows import Rows, with_finite_padding, with_zero_padding

__all__ = [
    "RowAttention",
    "Rows",
    "attention_obstacle",
    "dropped",
    "multihead",
    "with_finite_padding",
    "with_zero_padding",
]
