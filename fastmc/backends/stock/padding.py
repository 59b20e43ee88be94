"""Padding masks for plain products, where None means that there is no padding and so no work."""

import torch
from torch import Tensor

from fastmc.reference.masks import kept


def flags(mask: Tensor | None, sequence: Tensor, name: str, dim: int = 1) -> Tensor | None:
    """Bool [B,T] for the positions of `sequence` along `dim`."""
    return None if mask is None else kept(mask, sequence, name, dim)


def zeroed(x: Tensor, keep: Tensor | None) -> Tensor:
    """`x` with zeros where `keep` is False. A product with the mask would let a NaN through."""
    return x if keep is None else torch.where(keep, x, 0)


def softmax(scores: Tensor, allowed: Tensor | None, dim: int) -> Tensor:
    """Softmax over the allowed entries, and zeros elsewhere, also where none is allowed."""
    if allowed is None:
        return scores.softmax(dim)
    return torch.where(allowed, scores, torch.finfo(scores.dtype).min).softmax(dim) * allowed
