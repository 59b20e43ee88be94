"""Launches `csrc/cpu/kernels/scan*` with a GRU or LSTM cell."""

from torch import Tensor

from fastmc.backends.calls import Recurrent
from fastmc.backends.cpu import native_passes
from fastmc.backends.cpu.scan import allocate_records

NEEDS_OUTPUTS = False
forward, backward = native_passes("recurrent")


def allocate_saved(call: Recurrent) -> list[Tensor]:
    return allocate_records(call.input, call.weight_hh.shape[1], call.cell, 2 if call.bidirectional else 1)
