"""Random inputs for the probe, from which each adapter builds the arguments of its family."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

BATCH = 3


@dataclass(frozen=True)
class ProbeInputs:
    """Makes batches of `BATCH` sequences of up to `steps` steps, with values of about the magnitude `scale`.

    Everything but the masks requires a gradient, and the probe compares those gradients too.
    """

    device: torch.device
    dtype: torch.dtype
    steps: int
    scale: float

    def values(self, *shape: int) -> Tensor:
        return (torch.randn(shape) * self.scale).to(self.device, self.dtype).requires_grad_()

    def states(self, *shape: int) -> Tensor:
        return self.values(*shape).tanh()

    def sequences(self, width: int) -> Tensor:
        return self.values(BATCH, self.steps, width)

    def gates(self) -> Tensor:
        """Gates [B,T] that reach a little beyond [0, 1], as unnormalised attention scores can."""
        return (torch.rand(BATCH, self.steps) * 1.2 - 0.1).to(self.device, self.dtype).requires_grad_()

    def mask(self, steps: int) -> Tensor:
        """A bool mask [B,steps] of three samples: one padded at its end, one full, and one with gaps from its start."""
        positions = torch.arange(steps)
        return torch.stack([positions < steps - 2, positions >= 0, positions % 3 != 0]).to(self.device)

    def packed(self, padded: Tensor) -> PackedSequence:
        """Pack `padded` [B,T,*]. The sorting permutation is not its own inverse, so confusing the two would show."""
        lengths = [self.steps - 3, self.steps, self.steps - 1]
        return pack_padded_sequence(padded, lengths, batch_first=True, enforce_sorted=False)
