"""Helpers that apply padding masks. A mask of None means that there is no padding, and costs nothing."""

import torch
from torch import Tensor

from fastmc.reference.masks import kept


def flags(mask: Tensor | None, sequence: Tensor, name: str, dim: int = 1) -> Tensor | None:
    """Return `reference.masks.kept`'s bool [B,T], or None if there is no mask."""
    return None if mask is None else kept(mask, sequence, name, dim)


def zeroed(x: Tensor, keep: Tensor | None) -> Tensor:
    """Return `x` with zeros where `keep` is False. Multiplying by the mask would let a NaN through."""
    return x if keep is None else torch.where(keep, x, 0)


def softmax(scores: Tensor, allowed: Tensor | None, dim: int) -> Tensor:
    """Take a softmax over the allowed entries. All others get 0, even in a row where none is allowed."""
    if allowed is None:
        return scores.softmax(dim)
    return torch.where(allowed, scores, torch.finfo(scores.dtype).min).softmax(dim) * allowed
