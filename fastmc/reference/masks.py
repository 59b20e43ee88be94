"""Turning padding, causality and windows into boolean masks, and a softmax that respects such masks."""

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


def _checked_lengths_vmap(_: Any, dims: tuple[int, ...], lengths: Tensor, *rest: Any) -> tuple[Tensor, int]:
    return torch.ops.fastmc.checked_lengths(lengths, *rest), dims[0]


_library.impl("checked_lengths", _checked_lengths, "CPU")
torch.library.register_fake("fastmc::checked_lengths", lambda lengths, *_: torch.empty_like(lengths), lib=_library)
torch.library.register_vmap("fastmc::checked_lengths", _checked_lengths_vmap, lib=_library)


def kept(mask: Tensor | None, sequence: Tensor, name: str, dim: int = 1) -> Tensor:
    """Return bool [B,T], True at the kept positions of `sequence` along `dim`.

    `mask` is a bool mask, lengths or None. An error about its lengths calls it `name`.
    """
    length = sequence.shape[dim]
    if mask is None:
        return sequence.new_ones((sequence.shape[0], length), dtype=torch.bool)
    if mask.dim() == 2:
        return mask
    if mask.is_cpu and not tracing.exporter():  # On a GPU or in an exported file, bad lengths are clamped instead.
        mask = torch.ops.fastmc.checked_lengths(mask, length, name)
    return torch.arange(length, device=sequence.device) < mask.unsqueeze(1)


def _end(keep: Tensor | None, length: int) -> Tensor | int:
    """Return the position after each sample's last kept one, as [B,1,1,1], or `length` if there is no mask."""
    return length if keep is None else (keep.long().flip(1).cumsum(1) > 0).sum(1)[:, None, None, None]


def band_mask(
    align: str, left: int, right: int, query: Tensor, key: Tensor, kept_queries: Tensor | None, kept_keys: Tensor | None
) -> Tensor:
    """Return bool [B or 1,1,L,S], True for the keys from `left` before each query's diagonal to `right` after it.

    `query` is [B,heads,L,d] and `key` is [B,heads,S,d]. One of the two limits may be -1, which means no limit. Causal
    attention has a `right` of 0. With "bottom_right", a sample's last kept query lines up with its last kept key.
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
    """Combine a call's causality and window into `band_mask`'s (align, left, right), or None if it has neither."""
    if causal != "none":
        return causal, window_left, 0
    return None if window_left < 0 and window_right < 0 else (align, window_left, window_right)


def unexpanded(mask: Tensor) -> Tensor:
    """Undo `expand`: return a view of `mask` with size 1 along each dimension whose stride is 0."""
    for dim, stride in enumerate(mask.stride()):
        if stride == 0 and mask.shape[dim] > 1:
            mask = mask.narrow(dim, 0, 1)
    return mask


def masked_softmax(scores: Tensor, allowed: Tensor, dim: int) -> Tensor:
    """Take a softmax over the allowed entries. All others get 0, even in a row where none is allowed."""
    # A row of nothing but -inf would give NaN, in the gradient too, so such a row is filled with zeros.
    filler = torch.where(allowed.any(dim, keepdim=True), -torch.inf, 0.0).to(scores.dtype)
    return torch.where(allowed, torch.where(allowed, scores, filler).softmax(dim), 0)
