"""What the time loop saves for its backward pass. csrc/cpu/records.h has the sizes."""

import torch
from torch import Tensor

from fastmc.backends.cpu import module


def record_floats(input: Tensor, size: int, cell: str, directions: int) -> int:
    """A header, and room for a record of every step. Kept steps fill it from the front."""
    line, slots = module().RECORD_LINE, module().RECORD_SLOTS[cell]
    steps = input.shape[0] * input.shape[1] if input.dim() == 3 else input.shape[0]
    floats: int = line + directions * steps * slots * ((size + line - 1) // line * line)
    return floats


def allocate_records(input: Tensor, size: int, cell: str, directions: int = 1) -> list[Tensor]:
    return [input.new_empty(record_floats(input, size, cell, directions), dtype=torch.float32)]
