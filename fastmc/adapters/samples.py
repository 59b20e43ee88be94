"""Random inputs for a probe."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

BATCH = 3


@dataclass(frozen=True)
class Samples:
    """Batches of `BATCH` sequences of up to `steps` steps, with values of about `scale`.

    The probe compares the gradient of each tensor that requires one, which masks do not.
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
        """[B,T], a little beyond [0, 1] since unnormalised attention scores can be."""
        return (torch.rand(BATCH, self.steps) * 1.2 - 0.1).to(self.device, self.dtype).requires_grad_()

    def mask(self, steps: int) -> Tensor:
        """Bool [B,steps]: a sample padded at its end, a whole one, and one with gaps from its start."""
        positions = torch.arange(steps)
        return torch.stack([positions < steps - 2, positions >= 0, positions % 3 != 0]).to(self.device)

    def packed(self, padded: Tensor) -> PackedSequence:
        """`padded` [B,T,*] with lengths whose sorting permutation is not its own inverse."""
        lengths = [self.steps - 3, self.steps, self.steps - 1]
        return pack_padded_sequence(padded, lengths, batch_first=True, enforce_sorted=False)
