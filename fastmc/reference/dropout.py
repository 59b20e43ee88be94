"""Dropout with a counter-based mask. `csrc/common/dropout.h` computes the same bits."""

import math

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF


def _mix(x: Tensor) -> Tensor:
    """A bijection of 32-bit words in which each input bit reaches every output bit."""
    x = ((x ^ (x >> 16)) * 0x7FEB352D) & _WORD
    # The multiplier is 0x846CA68B, written as its negative residue so that int64 cannot overflow.
    x = ((x ^ (x >> 15)) * (0x846CA68B - 2**32)) & _WORD
    return x ^ (x >> 16)


def drop_entries(weights: Tensor, probability: float, seed: Tensor, row: Tensor | None = None) -> Tensor:
    """Drop entries of `weights` by their row and column.

    `row` [...,1] numbers the rows. By default they count through all the leading dimensions.
    """
    *leading, columns = weights.shape
    if row is None:
        row = torch.arange(math.prod(leading), device=weights.device).view(*leading, 1)
    row_key = _mix((_mix((row & _WORD) ^ seed[0]) + (row >> 32)) & _WORD)
    column_key = _mix((torch.arange(columns, device=weights.device) + seed[1]) & _WORD)
    survives = _mix((row_key + column_key) & _WORD) >> 8 >= int(probability * 2**24)
    return weights * survives * (1 / (1 - probability) if probability < 1 else 0.0)


def dropout(input: Tensor, residual: Tensor | None, seed: Tensor, dropout_p: float, relu: bool) -> list[Tensor]:
    output = drop_entries(input.relu() if relu else input, dropout_p, seed)
    return [output if residual is None else residual + output]
