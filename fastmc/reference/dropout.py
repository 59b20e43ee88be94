"""Dropout whose mask is a hash of the seed, the row and the column, so that backward can recompute it.

`csrc/common/dropout.h` computes the same bits.
"""

import math

import torch
from torch import Tensor

from fastmc.backends.calls import Dropout

_LOW_32_BITS = 0xFFFFFFFF


def _mix(x: Tensor) -> Tensor:
    """Hash 32-bit integers, one to one, so that each input bit affects every output bit."""
    x = ((x ^ (x >> 16)) * 0x7FEB352D) & _LOW_32_BITS
    # The multiplier is 0x846CA68B, written as its negative residue so that int64 cannot overflow.
    x = ((x ^ (x >> 15)) * (0x846CA68B - 2**32)) & _LOW_32_BITS
    return x ^ (x >> 16)


def drop_entries(weights: Tensor, probability: float, seed: Tensor, row: Tensor | None = None) -> Tensor:
    """Drop entries of `weights` by their row and column.

    `row` [...,1] numbers the rows. By default they count through all the leading dimensions.
    """
    *leading, columns = weights.shape
    if row is None:
        row = torch.arange(math.prod(leading), device=weights.device).view(*leading, 1)
    row_key = _mix((_mix((row & _LOW_32_BITS) ^ seed[0]) + (row >> 32)) & _LOW_32_BITS)
    column_key = _mix((torch.arange(columns, device=weights.device) + seed[1]) & _LOW_32_BITS)
    # The hash's top 24 bits serve as a uniform random number.
    survives = _mix((row_key + column_key) & _LOW_32_BITS) >> 8 >= int(probability * 2**24)
    return weights * survives * (1 / (1 - probability) if probability < 1 else 0.0)


def dropout(call: Dropout) -> list[Tensor]:
    output = drop_entries(call.input.relu() if call.relu else call.input, call.dropout_p, call.seed)
    return [output if call.residual is None else call.residual + output]
