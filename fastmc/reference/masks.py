"""Masks as booleans, and the softmax that respects them."""

from typing import Any

import torch
from torch import Tensor

from fastmc import tracing

# Lengths are checked inside a registered op, because a compiled graph cannot branch on values.
_library = torch.library.Library("fastmc", "FRAGMENT")
_library.define("checked_lengths(Tensor lengths, SymInt limit, str name) -> Tensor")


def _checked_lengths(lengths: Tensor, limit: int, name: str) -> Tensor:
    wrong = lengths[(lengths < 0) | (lengths > limit)]
    if len(wrong):
        raise ValueError(f"{name} holds the length {int(wrong[0])}, but lengths must be from 0 to {limit}")
    return lengths.clone()


def _checked_lengths_mapped(_: Any, dims: tuple[int, ...], lengths: Tensor, *rest: Any) -> tuple[Tensor, int]:
    return torch.ops.fastmc.checked_lengths(lengths, *rest), dims[0]


_library.impl("checked_lengths", _checked_lengths, "CPU")
torch.library.register_fake("fastmc::checked_lengths", lambda lengths, *_: torch.empty_like(lengths), lib=_library)
torch.library.register_vmap("fastmc::checked_lengths", _checked_lengths_mapped, lib=_library)


def kept(mask: Tensor | None, sequence: Tensor, name: str, dim: int = 1) -> Tensor:
    """Bool [B,T] for the positions of `sequence` along `dim`, from a bool mask, lengths or None."""
    length = sequence.shape[dim]
    if mask is None:
        return sequence.new_ones((sequence.shape[0], length), dtype=torch.bool)
    if mask.dim() == 2:
        return mask
    if mask.is_cpu and not tracing.exporter():  # a file cannot raise, so it clamps, as a GPU does
        mask = torch.ops.fastmc.checked_lengths(mask, length, name)
    return torch.arange(length, device=sequence.device) < mask.unsqueeze(1)


def _end(keep: Tensor | None, length: int) -> Tensor | int:
    """One past each sample's last kept position, as [B,1,1,1]."""
    return length if keep is None else (keep.long().flip(1).cumsum(1) > 0).sum(1)[:, None, None, None]


def band_mask(
    align: str, left: int, right: int, query: Tensor, key: Tensor, kept_queries: Tensor | None, kept_keys: Tensor | None
) -> Tensor:
    """Bool [B or 1,1,L,S]: the keys [B,heads,S,d] from `left` before each query's diagonal to `right` after it.

    The queries are [B,heads,L,d]. One of the two limits may be -1, for none. Causality is a `right` of 0.
    """
    rows, columns = query.shape[2], key.shape[2]
    diagonal = torch.arange(rows, device=query.device)[None, None, :, None]
    if align == "bottom_right":
        diagonal = diagonal + _end(kept_keys, columns) - _end(kept_queries, rows)
    column = torch.arange(columns, device=query.device)
    if left < 0 or right < 0:
        return column <= diagonal + right if left < 0 else column >= diagonal - left
    return (column >= diagonal - left) & (column <= diagonal + right)


def band_of(causal: str, align: str, window_left: int, window_right: int) -> tuple[str, int, int] | None:
    """A call's causality and window together, as the first arguments of `band_mask`. None if it has neither."""
    if causal != "none":
        return causal, window_left, 0
    return None if window_left < 0 and window_right < 0 else (align, window_left, window_right)


def unexpanded(mask: Tensor) -> Tensor:
    """A view of `mask` with a size of 1 along each dimension that only repeats its entries."""
    for dim, stride in enumerate(mask.stride()):
        if stride == 0 and mask.shape[dim] > 1:
            mask = mask.narrow(dim, 0, 1)
    return mask


def masked_softmax(scores: Tensor, allowed: Tensor, dim: int) -> Tensor:
    """Softmax over the allowed entries, and zeros elsewhere, also where none is allowed."""
    filler = torch.where(allowed.any(dim, keepdim=True), -torch.inf, 0.0).to(scores.dtype)
    return torch.where(allowed, torch.where(allowed, scores, filler).softmax(dim), 0)
