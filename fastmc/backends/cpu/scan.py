"""What the time loop saves for its backward pass. csrc/cpu/records.h has the sizes."""

import torch
from torch import Tensor

from fastmc.backends.cpu import module


def allocate_records(input: Tensor, size: int, cell: str, directions: int = 1) -> list[Tensor]:
    """A header, and room for a record of every step. Kept steps fill it from the front."""
    line, slots = module().RECORD_LINE, module().RECORD_SLOTS[cell]
    record = slots * ((size + line - 1) // line * line)
    return [input.new_empty(line + directions * input.shape[0] * input.shape[1] * record, dtype=torch.float32)]
