"""`BiAttention`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmc.nn.factory import Device, empty_parameter
from fastmc.nn.trilinear_similarity import reset_similarity_weight
from fastmc.ops.arguments import check_choice, check_positive, check_probability
from fastmc.ops.bi_attention import MODES, bi_attention


class BiAttention(torch.nn.Module):
    """The attention flow layer: [B,T,width] and [B,J,width] to [B,T,4*width]. See `bi_attention`.

    In training, `dropout` applies to the inputs of the scores alone.
    """

    def __init__(
        self,
        width: int,
        *,
        mode: str = "max",
        dropout: float = 0.0,
        zero_padding: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        width = check_positive("BiAttention", "width", width)
        check_choice("BiAttention", "mode", mode, MODES)
        dropout = check_probability("BiAttention", "dropout", dropout)
        self.width, self.mode, self.dropout, self.zero_padding = width, mode, dropout, zero_padding
        self.weight = empty_parameter(3 * width, device=device, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_similarity_weight(self.weight)

    def forward(
        self,
        context: Tensor,
        query: Tensor,
        context_mask: Tensor | None = None,
        query_mask: Tensor | None = None,
        *,
        need_weights: bool = False,
    ) -> Any:
        dropping = self.training and self.dropout > 0
        return bi_attention(
            context,
            query,
            self.weight,
            context_mask,
            query_mask,
            mode=self.mode,
            score_context=F.dropout(context, self.dropout) if dropping else None,
            score_query=F.dropout(query, self.dropout) if dropping else None,
            zero_padding=self.zero_padding,
            need_weights=need_weights,
        )

    def extra_repr(self) -> str:
        return f"{self.width}, mode={self.mode!r}, dropout={self.dropout}, zero_padding={self.zero_padding}"
