"""Launches `csrc/cpu/runtime/stack.cpp`, which takes all the layers of a GRU or LSTM in one call."""

import torch
from torch import Tensor

from fastmc.backends.calls import RecurrentStack
from fastmc.backends.cpu import native_passes
from fastmc.backends.cpu.scan import saved_float_count

NEEDS_OUTPUTS = False
forward, backward = native_passes("recurrent_stack")


def allocate_saved(call: RecurrentStack) -> list[Tensor]:
    """Allocate a row of records for each layer, and then the outputs of all layers but the last, if there are any."""
    input, directions = call.input, 2 if call.bidirectional else 1
    floats_per_layer = saved_float_count(input, call.hidden_size, call.cell, directions)
    saved = [input.new_empty(call.layers, floats_per_layer, dtype=torch.float32)]
    if call.layers > 1:
        saved.append(input.new_empty(call.layers - 1, *input.shape[:-1], directions * call.hidden_size))
    return saved
