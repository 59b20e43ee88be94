"""Launches `csrc/cpu/kernels/scan*` with a gated cell."""

from torch import Tensor

from fastmc.backends.calls import GatedGRU
from fastmc.backends.cpu import native_passes
from fastmc.backends.cpu.scan import allocate_records

NEEDS_OUTPUTS = False
forward, backward = native_passes("gated_gru")


def allocate_saved(call: GatedGRU) -> list[Tensor]:
    return allocate_records(call.input, call.weight_hh.shape[1], call.mode)
