"""Allocates the records that the recurrent time loop saves for backward. csrc/cpu/runtime/records.h defines their size."""

import torch
from torch import Tensor

from fastmc.backends.cpu import module


def saved_float_count(input: Tensor, hidden_size: int, cell: str, directions: int) -> int:
    """Return the number of floats in one layer's saved tensor: a header of one cache line, and a record for each step.

    Only kept steps write a record. Padded steps are counted too, because counting the kept ones would read the mask.
    """
    line, slots = module().RECORD_LINE, module().RECORD_SLOTS[cell]
    steps = input.shape[0] * input.shape[1] if input.dim() == 3 else input.shape[0]
    floats: int = line + directions * steps * slots * ((hidden_size + line - 1) // line * line)
    return floats


def allocate_records(input: Tensor, hidden_size: int, cell: str, directions: int = 1) -> list[Tensor]:
    return [input.new_empty(saved_float_count(input, hidden_size, cell, directions), dtype=torch.float32)]
