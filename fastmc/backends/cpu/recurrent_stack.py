"""Launches `csrc/cpu/stack.cpp`, which takes all the layers of a GRU or LSTM in one call."""

import torch
from torch import Tensor

from fastmc.backends.calls import RecurrentStack
from fastmc.backends.cpu import passes
from fastmc.backends.cpu.scan import record_floats

NEEDS_OUTPUTS = False
forward, backward = passes("recurrent_stack")


def allocate_saved(call: RecurrentStack) -> list[Tensor]:
    """Each layer's records, and then the outputs of the inner layers if there are any."""
    input, directions = call.input, 2 if call.bidirectional else 1
    saved = [
        input.new_empty(call.layers, record_floats(input, call.hidden_size, call.cell, directions), dtype=torch.float32)
    ]
    if call.layers > 1:
        saved.append(input.new_empty(call.layers - 1, *input.shape[:-1], directions * call.hidden_size))
    return saved
