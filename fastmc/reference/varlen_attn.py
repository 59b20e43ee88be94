"""Attention within samples that are packed end to end, computed as `masked_attention` on a padded copy."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastmc import tracing
from fastmc.backends.calls import MaskedAttention, VarlenAttn
from fastmc.reference.masked_attention import masked_attention

# Offsets are checked inside a registered op, because a compiled graph cannot branch on values.
_library = torch.library.Library("fastmc", "FRAGMENT")
_library.define("checked_offsets(Tensor offsets, SymInt rows, SymInt longest, str side) -> Tensor")


def checked_offsets(offsets: Tensor, rows: int, longest: int, side: str) -> Tensor:
    """Check that `offsets` [...,B+1] divide `rows` into samples of at most `longest` rows, and return a copy.

    `side` is "q" or "k", for the error message.
    """
    lengths = offsets.diff()
    if (offsets[..., 0] != 0).any() or (offsets[..., -1] != rows).any() or (offsets < 0).any() or (lengths < 0).any():
        raise ValueError(f"varlen_attn: cu_seq_{side} must start at 0, never decrease, and end at the {rows} rows")
    if (lengths > longest).any():
        raise ValueError(
            f"varlen_attn: cu_seq_{side} has a sample of {int(lengths.max())} rows, but max_{side} is {longest}"
        )
    return offsets.clone()


def _checked_offsets_vmap(_: Any, dims: tuple[int, ...], offsets: Tensor, *rest: Any) -> tuple[Tensor, int]:
    return torch.ops.fastmc.checked_offsets(offsets.movedim(dims[0], 0), *rest), 0


_library.impl("checked_offsets", checked_offsets, "CPU")
torch.library.register_fake("fastmc::checked_offsets", lambda offsets, *_: torch.empty_like(offsets), lib=_library)
torch.library.register_vmap("fastmc::checked_offsets", _checked_offsets_vmap, lib=_library)


class PaddedSamples(NamedTuple):
    """The indices that convert between packed rows and a padded batch. Building them never waits for a GPU."""

    rows: Tensor  # [B,longest]: the packed row at each position. The padding points one past the last row.
    kept: Tensor  # bool [B,longest]

    @classmethod
    def of(cls, offsets: Tensor, row_count: int, longest: int, side: str) -> "PaddedSamples":
        if offsets.is_cpu and not tracing.exporter():  # On a GPU or in an exported file, bad offsets are clamped.
            offsets = torch.ops.fastmc.checked_offsets(offsets, row_count, longest, side)
        offsets = offsets.long().clamp(0, row_count).unsqueeze(1)
        rows = offsets[:-1] + torch.arange(longest, device=offsets.device)
        kept = rows < offsets[1:]
        return cls(torch.where(kept, rows, row_count), kept)

    def pad(self, packed: Tensor) -> Tensor:
        """Gather packed rows [R,heads,d] into [B,heads,longest,d], with zeros in the padding."""
        return torch.cat([packed, packed.new_zeros((1, *packed.shape[1:]))])[self.rows].transpose(1, 2)

    def pack(self, padded: Tensor, row_count: int) -> Tensor:
        """Scatter [B,heads,longest,d] into packed rows [R,heads,d]. The padding lands in a spare row, which is cut."""
        packed = padded.new_zeros((row_count + 1, padded.shape[1], padded.shape[3]))
        return packed.index_put((self.rows,), padded.transpose(1, 2))[:-1].clone()


def as_batch(call: VarlenAttn, *tensors: Tensor | None) -> MaskedAttention:
    """Return a call with the options of `call`. `tensors` are its query, key, value, key_mask and query_mask."""
    options = call.seed, call.dropout_p, call.scale, "none", False, "bottom_right", call.window_left, call.window_right
    return MaskedAttention._make((*tensors[:3], None, *tensors[3:], *options))


def as_padded(call: VarlenAttn) -> tuple[MaskedAttention, PaddedSamples]:
    """Return the same call on a padded copy, and the indices of its queries."""
    queries = PaddedSamples.of(call.cu_seq_q, call.query.shape[0], call.max_q, "q")
    keys = PaddedSamples.of(call.cu_seq_k, call.key.shape[0], call.max_k, "k")
    tensors = queries.pad(call.query), keys.pad(call.key), keys.pad(call.value), keys.kept, queries.kept
    return as_batch(call, *tensors), queries


def varlen_attn(call: VarlenAttn) -> list[Tensor]:
    (padded, queries), (row_count, heads, _) = as_padded(call), call.query.shape
    head = torch.arange(heads, device=call.query.device)[:, None, None]
    [output] = masked_attention(padded, dropout_rows=head * row_count + queries.rows[:, None, :, None])
    return [queries.pack(output, row_count)]
