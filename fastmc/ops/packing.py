"""Between a `PackedSequence` and the padded batch that the ops take."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


class Packing:
    """Where each row of a `PackedSequence` lies in a padded batch [B,T,*].

    Each way is one indexed copy, where torch's helpers copy step by step and then permute the batch.
    Samples are in the caller's order, or longest first with `keep_sorted`.
    """

    def __init__(self, op: str, sequence: PackedSequence, *, keep_sorted: bool = False) -> None:
        data, sizes = sequence.data, sequence.batch_sizes
        self._sequence, self.shape = sequence, (int(sizes[0]), len(sizes))
        active = torch.arange(self.shape[0], device=sizes.device) < sizes.unsqueeze(1)  # [T,B]
        steps, samples = active.nonzero().to(data.device, non_blocking=True).unbind(1)
        if data.shape[:1] != steps.shape:
            raise ValueError(f"{op}: packed data has shape {tuple(data.shape)}, but batch_sizes add up to {len(steps)}")
        self.lengths = active.sum(0).to(data.device, non_blocking=True)
        if not keep_sorted and sequence.sorted_indices is not None and sequence.unsorted_indices is not None:
            samples = sequence.sorted_indices.index_select(0, samples)
            self.lengths = self.lengths.index_select(0, sequence.unsorted_indices)
        self._rows = steps.add(samples, alpha=self.shape[1])

    def pad(self, data: Tensor) -> Tensor:
        """Packed rows [N,*] as [B,T,*]. The padding is left unwritten, since no op reads it."""
        padded = data.new_empty((self.shape[0] * self.shape[1], *data.shape[1:]))
        return padded.index_copy_(0, self._rows, data).view(*self.shape, *data.shape[1:])

    def pack(self, padded: Tensor) -> PackedSequence:
        _, *layout = self._sequence
        return PackedSequence(padded.flatten(0, 1).index_select(0, self._rows), *layout)
