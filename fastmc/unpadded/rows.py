"""Gathering the kept positions of a padded batch into rows, and scattering them back."""

import torch
import torch.nn.functional as F
from torch import Tensor


class Rows:
    """The positions that the bool mask `kept` [B,T] marks, ordered by sample and then by step.

    The padded tensors are [B,T,...], or [T,B,...] without `batch_first`. `offsets` [B+1] gives each sample's first row,
    and `longest` is the largest number of rows in a sample. Constructing this synchronises a GPU.
    """

    def __init__(self, kept: Tensor, batch_first: bool = True) -> None:
        (batch, length), lengths = kept.shape, kept.sum(1)
        samples, steps = kept.nonzero(as_tuple=True)
        self.kept, self.batch_first = kept, batch_first
        self.offsets = F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
        self.longest = int(lengths.max()) if batch else 0
        self._padded_shape = (batch, length) if batch_first else (length, batch)
        self._flat_indices = steps.add(samples, alpha=length) if batch_first else samples.add(steps, alpha=batch)

    def gather(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self._flat_indices)

    def scatter(self, rows: Tensor) -> Tensor:
        flat = rows.new_zeros((self.kept.numel(), *rows.shape[1:]))
        return flat.index_copy_(0, self._flat_indices, rows).view(*self._padded_shape, *rows.shape[1:])


# A stack that has to run padded applies these to its input and its output, to give the same result as on rows.


def with_finite_padding(x: Tensor, kept: Tensor) -> Tensor:
    """`x` with zeros in place of NaN and infinity in the padding, which a zero attention weight would not hide."""
    return torch.where(kept.unsqueeze(-1) | x.isfinite(), x, 0)


def with_zero_padding(x: Tensor, kept: Tensor) -> Tensor:
    return x.clone().masked_fill_(~kept.unsqueeze(-1), 0)  # `masked_fill` would not keep the strides.
