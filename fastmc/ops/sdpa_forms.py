"""Rewrites the less common forms of a call to SDPA into the form that the `masked_attention` op takes.

SDPA (`F.scaled_dot_product_attention`) accepts any number of leading dimensions, and a `CausalBias` as its mask. The op
takes [B,heads,L,d] tensors and an `is_causal` flag.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastmc import tracing

_NAME = "masked_attention"


class LeadingDimensions(NamedTuple):
    """The broadcast leading dimensions of a call, and their conversion to [B,heads] and back.

    The first dimension becomes the batch, and the others are merged into the heads.
    """

    shape: tuple[int, ...]  # the shape of the scores, without their last two dimensions
    grouped: bool  # whether the last dimension holds query heads that share key heads (grouped-query attention)

    @classmethod
    def unless_standard(cls, query: Any, key: Any, value: Any, enable_gqa: bool) -> "LeadingDimensions | None":
        """Return None if the op takes the operands as they are, or if its own checks will refuse them."""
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
            leading = list(operands[name].shape[:-2])
            if grouped and leading and leading[-1] > 0 and query.shape[-3] % leading[-1] == 0:
                leading[-1] = query.shape[-3]
            if not _can_broadcast(leading, shape):
                raise ValueError(
                    f"{_NAME}: {name} has shape {tuple(operands[name].shape)}, but its leading dimensions "
                    f"must broadcast with {shape}"
                )
            shape = tuple(torch.broadcast_shapes(shape, leading))
        return cls(shape, grouped)

    def merge_operands(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        if isinstance(attn_mask, Tensor):
            scores = (*self.shape, query.shape[-2], key.shape[-2])
            if not _can_broadcast(attn_mask.shape, scores) or torch.broadcast_shapes(attn_mask.shape, scores) != scores:
                raise ValueError(
                    f"{_NAME}: attn_mask has shape {tuple(attn_mask.shape)}, but must broadcast to the scores' {scores}"
                )
            attn_mask = self._merged(attn_mask, grouped=False)
        if not self.shape:
            return query[None, None], key[None, None], value[None, None], attn_mask
        query = query.expand(*self.shape, -1, -1)
        return self._merged(query, False), self._merged(key, self.grouped), self._merged(value, self.grouped), attn_mask

    def _merged(self, x: Tensor, grouped: bool) -> Tensor:
        """Return `x` in four dimensions. It is copied only if it broadcasts along some but not all merged ones."""
        x = x[(None,) * (len(self.shape) + 2 - x.dim())]
        if len(self.shape) == 1:
            # SDPA treats a single leading dimension as the heads. It is the batch here, because the padding masks index
            # the first dimension, so grouped keys and values have to be repeated.
            if grouped and x.shape[0] not in (1, self.shape[0]):
                x = x.repeat_interleave(self.shape[0] // x.shape[0], 0)
            return x.unsqueeze(1)
        if len(self.shape) > 2 and math.prod(x.shape[1:-2]) != 1:
            x = x.expand(-1, *self.shape[1:-1], -1 if grouped else self.shape[-1], -1, -1)
        return x.flatten(1, -3) if self.shape else x

    def with_batch(self, mask: Tensor | None) -> Tensor | None:
        """Add a batch of 1 to the padding mask of a call with no leading dimensions, which is flags or one length."""
        return mask.unsqueeze(0) if not self.shape and isinstance(mask, Tensor) and mask.dim() < 2 else mask

    def restore(self, y: Tensor) -> Tensor:
        """Give a result the caller's leading dimensions again.

        It is copied if autograd or an exporter is recording, so that the caller may change it in place.
        """
        y = y.reshape(*self.shape, *y.shape[2:])
        return y.clone() if y.requires_grad or tracing.is_recording() else y


def broadcasts(have: int, need: int) -> bool:
    """Return whether a size of `have` broadcasts to `need`.

    The order of the comparisons matters in an export: testing `have == 1` first would constrain a dynamic size.
    """
    return tracing.is_always(have == 1) or have == need or have == 1


def _can_broadcast(first: Any, second: Any) -> bool:
    pairs = zip(reversed(first), reversed(second), strict=False)
    return all(tracing.is_always(b == 1) or broadcasts(a, b) or b == 1 for a, b in pairs)


def causal_bias_as_options(
    bias: Any, query: Tensor, key: Tensor, has_padding: bool, has_diagonal: bool
) -> tuple[Tensor | None, str | None]:
    """Translate a `CausalBias`. Return `(None, align)` if `is_causal` means the same, and otherwise `(mask, None)`.

    An explicit mask is needed in two cases. One is a lower-right bias with padding masks (`has_padding`), because the
    bias has a fixed diagonal while "bottom_right" moves with the padding. The other is a call that already uses its one
    diagonal for `is_causal` or a window (`has_diagonal`).
    """
    rows, columns = query.shape[-2], key.shape[-2]
    # SDPA treats a square bias as upper-left. A recorded graph cannot, because it will also run at other lengths.
    is_square = not tracing.is_recording() and bias.seq_len_q == bias.seq_len_kv
    upper_left = bias.variant.name == "UPPER_LEFT" or is_square
    if not upper_left and (bias.seq_len_q, bias.seq_len_kv) != (rows, columns):
        raise ValueError(
            f"{_NAME}: attn_mask is a CausalBias for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, "
            f"but the call has {rows} and {columns}"
        )
    if not has_diagonal and (upper_left or not has_padding):
        return None, "top_left" if upper_left else "bottom_right"
    return query.new_ones((rows, columns), dtype=torch.bool).tril(0 if upper_left else columns - rows), None
