"""The result types that an editor infers for the public API. mypy checks this file, and nothing runs it."""

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from typing_extensions import assert_type

import fastmc
from fastmc import nn

Pair = tuple[Tensor, Tensor]


def ops(x: Tensor, flag: bool) -> None:
    assert_type(fastmc.masked_attention(x, x, x, None, 0.1, True), Tensor)
    assert_type(fastmc.masked_attention(x, x, x, need_weights=True), Pair)
    assert_type(fastmc.masked_attention(x, x, x, need_weights=flag), Tensor | Pair)
    assert_type(fastmc.gated_gru(x, x, x, x), Tensor)
    assert_type(fastmc.gated_gru(x, x, x, x, return_states=True), Pair)
    assert_type(fastmc.bi_attention(x, x, x), Tensor)
    assert_type(fastmc.bi_attention(x, x, x, need_weights=True), Pair)
    assert_type(fastmc.bi_attention(x, x, x, need_weights=flag), Tensor | Pair)
    assert_type(fastmc.bi_attention(x, x, x, concat=False), Pair)
    assert_type(fastmc.bi_attention(x, x, x, concat=False, need_weights=True), tuple[Pair, Tensor])


def modules(x: Tensor, packed: PackedSequence) -> None:
    assert_type(nn.GRU(1, 1)(x, mask=x), Pair)
    assert_type(nn.GRU(1, 1)(packed), tuple[PackedSequence, Tensor])
    assert_type(nn.LSTM(1, 1)(x, (x, x)), tuple[Tensor, Pair])
    assert_type(nn.LSTM(1, 1)(packed), tuple[PackedSequence, Pair])
    assert_type(nn.GatedGRU(1, 1)(packed, packed), Tensor)
    assert_type(nn.GatedGRU(1, 1)(x, x, return_states=True), Pair)
    assert_type(nn.GatedGRU(1, 1)(packed, packed, return_states=True), tuple[PackedSequence, Tensor])
    assert_type(nn.BiAttention(1)(x, x), Tensor)
    assert_type(nn.BiAttention(1)(x, x, need_weights=True), Pair)
    assert_type(nn.TrilinearSimilarity(1)(x, x), Tensor)
    assert_type(nn.EpisodicMemory(1)(x, x), Pair)
    assert_type(nn.MultiheadAttention(1, 1)(x, x, x), tuple[Tensor, Tensor | None])
