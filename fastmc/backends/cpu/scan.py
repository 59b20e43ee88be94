"""What the scan saves for its backward pass."""

import torch
from torch import Tensor

_LINE = 16  # floats in a cache line, and in the widest vector


def allocate_records(input: Tensor, size: int, slots: int) -> list[Tensor]:
    """A header, and room for `slots` states at every step. Kept steps fill it from the front."""
    padded = (size + _LINE - 1) // _LINE * _LINE
    return [input.new_empty(_LINE + input.shape[0] * input.shape[1] * slots * padded, dtype=torch.float32)]
