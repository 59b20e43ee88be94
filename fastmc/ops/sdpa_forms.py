"""The rarer forms of a call that SDPA takes, rewritten as the usual one for `masked_attention`."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastmc import tracing

_NAME = "masked_attention"


class LeadingDimensions(NamedTuple):
    """Any number of leading dimensions, as [B,heads]: the first is the batch, and the others merge into the heads."""

    shape: tuple[int, ...]  # of the scores, without their last two dimensions
    grouped: bool  # whether the last of them is heads that share keys in groups

    @classmethod
    def unless_standard(cls, query: Any, key: Any, value: Any, enable_gqa: bool) -> "LeadingDimensions | None":
        """None for operands that the op takes as they are, or will refuse."""
        if not (isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)):
            return None
        if query.dim() == key.dim() == value.dim() and (query.dim() == 4 or (query.dim() == 3 and not enable_gqa)):
            return None
        if query.is_nested or key.is_nested or value.is_nested:
            return None
        operands = {"query": query, "key": key, "value": value}
        for name, x in operands.items():
            if x.dim() < 2:
                raise ValueError(f"{_NAME}: {name} has shape {tuple(x.shape)}, but must be [...,length,width]")
        grouped = bool(enable_gqa) and query.dim() > 2
        shape = tuple(query.shape[:-2])
        for name in ("key", "value"):
            own = list(operands[name].shape[:-2])
            if grouped and own and own[-1] > 0 and query.shape[-3] % own[-1] == 0:
                own[-1] = query.shape[-3]
            if not _compatible(own, shape):
                raise ValueError(
                    f"{_NAME}: {name} has shape {tuple(operands[name].shape)}, but its leading dimensions "
                    f"must broadcast with {shape}"
                )
            shape = tuple(torch.broadcast_shapes(shape, own))
        return cls(shape, grouped)

    def merge_operands(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        if isinstance(attn_mask, Tensor):
            scores = (*self.shape, query.shape[-2], key.shape[-2])
            if not _compatible(attn_mask.shape, scores) or torch.broadcast_shapes(attn_mask.shape, scores) != scores:
                raise ValueError(
                    f"{_NAME}: attn_mask has shape {tuple(attn_mask.shape)}, but must broadcast to the scores' {scores}"
                )
            attn_mask = self._merged(attn_mask, grouped=False)
        if not self.shape:
            return query[None, None], key[None, None], value[None, None], attn_mask
        query = query.expand(*self.shape, -1, -1)
        return self._merged(query, False), self._merged(key, self.grouped), self._merged(value, self.grouped), attn_mask

    def _merged(self, x: Tensor, grouped: bool) -> Tensor:
        """`x` in four dimensions. It is copied only if it repeats along some of the merged ones and not others."""
        x = x[(None,) * (len(self.shape) + 2 - x.dim())]
        if len(self.shape) == 1:
            # SDPA takes a lone leading dimension for the heads, but padding masks belong to it, so it is our batch.
            if grouped and x.shape[0] not in (1, self.shape[0]):
                x = x.repeat_interleave(self.shape[0] // x.shape[0], 0)
            return x.unsqueeze(1)
        if len(self.shape) > 2 and math.prod(x.shape[1:-2]) != 1:
            x = x.expand(-1, *self.shape[1:-1], -1 if grouped else self.shape[-1], -1, -1)
        return x.flatten(1, -3) if self.shape else x

    def with_batch(self, mask: Tensor | None) -> Tensor | None:
        """A padding mask for the merged call. Without leading dimensions, it is flags [T] or one length."""
        return mask.unsqueeze(0) if not self.shape and isinstance(mask, Tensor) and mask.dim() < 2 else mask

    def restore(self, y: Tensor) -> Tensor:
        """A result with the caller's leading dimensions. It is no view, so that it may be changed in place."""
        y = y.reshape(*self.shape, *y.shape[2:])
        return y.clone() if y.requires_grad or tracing.is_recording() else y


def broadcasts(have: int, need: int) -> bool:
    """Whether `have` is 1 or `need`. In this order, the questions leave an export's dynamic sizes free."""
    return tracing.is_always(have == 1) or have == need or have == 1


def _compatible(first: Any, second: Any) -> bool:
    pairs = zip(reversed(first), reversed(second), strict=False)
    return all(tracing.is_always(b == 1) or broadcasts(a, b) or b == 1 for a, b in pairs)


def causal_bias_as_options(
    bias: Any, query: Tensor, key: Tensor, has_padding: bool, has_band: bool
) -> tuple[Tensor | None, str | None]:
    """A `CausalBias` as an `align` for `is_causal` where that means the same, and otherwise as a mask.

    The bias has a fixed diagonal, while our lower right one moves with the padding, and a call has only one.
    """
    rows, columns = query.shape[-2], key.shape[-2]
    is_square = not tracing.is_recording() and bias.seq_len_q == bias.seq_len_kv  # a graph also runs at other lengths
    upper_left = bias.variant.name == "UPPER_LEFT" or is_square  # as SDPA reads it
    if not upper_left and (bias.seq_len_q, bias.seq_len_kv) != (rows, columns):
        raise ValueError(
            f"{_NAME}: attn_mask is a CausalBias for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, "
            f"but the call has {rows} and {columns}"
        )
    if not has_band and (upper_left or not has_padding):
        return None, "top_left" if upper_left else "bottom_right"
    return query.new_ones((rows, columns), dtype=torch.bool).tril(0 if upper_left else columns - rows), None
