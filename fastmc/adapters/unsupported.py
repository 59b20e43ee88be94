"""Layers that a user may expect `patch` to swap, but that have no kernel."""

import torch
from torch.nn import Module

_REASONS = (
    (torch.nn.RNN, "there is no fused kernel for torch.nn.RNN, only for GRU and LSTM"),
    (torch.nn.GRUCell, "a cell sees one step at a time: a loop over it can become fastmc.nn.GRU or gated_gru"),
    (torch.nn.LSTMCell, "a cell sees one step at a time: a loop over it can become fastmc.nn.LSTM"),
    (torch.nn.RNNCellBase, "there is no fused kernel for this cell"),
)


def missing_kernel(module: Module) -> str | None:
    """The reason why there is no kernel for `module`, or None if it is not one of these layers."""
    return next((reason for kind, reason in _REASONS if isinstance(module, kind)), None)
