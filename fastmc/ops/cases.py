"""Random tensors for the ops' cases in `fastmc check`. Each case has a batch of four."""

import torch
from torch import Tensor


def mask(length: int) -> Tensor:
    """A padding mask with one full sample, one with gaps, one padded at the end, and one empty."""
    full, empty = torch.ones(length, dtype=torch.bool), torch.zeros(length, dtype=torch.bool)
    return torch.stack([full, torch.rand(length) > 0.3, torch.arange(length) < length // 2, empty])


def linear(outputs: int, inputs: int) -> tuple[Tensor, Tensor]:
    return torch.randn(outputs, inputs) / (3 * inputs) ** 0.5, torch.randn(outputs) / 8


def cell(gates: int, inputs: int, size: int) -> tuple[Tensor, ...]:
    (weight_ih, bias_ih), (weight_hh, bias_hh) = linear(gates * size, inputs), linear(gates * size, size)
    return weight_ih, weight_hh, bias_ih, bias_hh


def flow() -> tuple[Tensor, ...]:
    """A context, a query and a weight."""
    return torch.randn(4, 45, 40), torch.randn(4, 11, 40), torch.randn(120) / 8
