"""Launches `csrc/cpu/kernels/gate_scores*`."""

import torch
from torch import Tensor

from fastmc.backends.calls import GateScores
from fastmc.backends.cpu import passes

NEEDS_OUTPUTS = False
forward, backward = passes("gate_scores")


def allocate_saved(call: GateScores) -> list[Tensor]:
    """The hidden layer's activations."""
    return [call.facts.new_empty((*call.facts.shape[:2], call.weight_out.shape[0]), dtype=torch.float32)]
