"""The attention flow layer of BiDAF and QANet, as a module that owns its weight."""

from typing import TYPE_CHECKING, Literal, overload

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmc.nn.factory import Device, empty_parameter
from fastmc.nn.trilinear_similarity import reset_similarity_weight
from fastmc.ops.bi_attention import MODES, bi_attention
from fastmc.runtime.arguments import check_choice, check_positive, check_probability


class BiAttention(torch.nn.Module):
    """The attention flow layer of BiDAF and QANet.

    This is `fastmc.bi_attention`, which gives the formulas, with its one parameter: `weight`, `[3D]`.

    Args:
        width: The width `D` of the context and of the query.
        mode: `"max"` for BiDAF, or `"coattention"` for QANet, CS224n and VSLNet.
        dropout: The dropout probability in training. It applies only to the context and the query that the scores are
            computed from, not to the values that are attended to.
        zero_padding: Whether to skip the padded context rows and write zeros there, instead of computing them.
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Example:
        >>> import torch
        >>> import fastmc
        >>> fastmc.nn.BiAttention(4, mode="coattention", dropout=0.1)
        BiAttention(4, mode='coattention', dropout=0.1, zero_padding=False)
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
        """Draw `weight` from Glorot's uniform distribution."""
        reset_similarity_weight(self.weight)

    @overload
    def forward(
        self,
        context: Tensor,
        query: Tensor,
        context_mask: Tensor | None = None,
        query_mask: Tensor | None = None,
        *,
        need_weights: Literal[False] = False,
    ) -> Tensor: ...
    @overload
    def forward(
        self,
        context: Tensor,
        query: Tensor,
        context_mask: Tensor | None = None,
        query_mask: Tensor | None = None,
        *,
        need_weights: Literal[True],
    ) -> tuple[Tensor, Tensor]: ...
    @overload
    def forward(
        self,
        context: Tensor,
        query: Tensor,
        context_mask: Tensor | None = None,
        query_mask: Tensor | None = None,
        *,
        need_weights: bool,
    ) -> Tensor | tuple[Tensor, Tensor]: ...
    def forward(
        self,
        context: Tensor,
        query: Tensor,
        context_mask: Tensor | None = None,
        query_mask: Tensor | None = None,
        *,
        need_weights: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Attend from the context to the query (c2q) and back (q2c).

        Args:
            context: The context `C`, `[B,T,D]`.
            query: The query, `[B,J,D]`.
            context_mask: Either a bool or integer `[B,T]` mask, where nonzero keeps a position, or integer lengths
                `[B]`.
            query_mask: The same for the query, `[B,J]` or `[B]`.
            need_weights: Whether to return the context-to-query attention weights as well.

        Returns:
            The concatenation `[C; c2q; C * c2q; C * q2c]`, `[B,T,4D]`. With `need_weights=True`, a pair of that and the
            weights, `[B,T,J]`.

        Example:
            >>> import torch
            >>> import fastmc
            >>> flow = fastmc.nn.BiAttention(4)
            >>> output, weights = flow(torch.randn(2, 5, 4), torch.randn(2, 3, 4), need_weights=True)
            >>> output.shape, weights.shape
            (torch.Size([2, 5, 16]), torch.Size([2, 5, 3]))
        """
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

    if TYPE_CHECKING:
        __call__ = forward  # torch declares `__call__` as returning Any

    def extra_repr(self) -> str:
        return f"{self.width}, mode={self.mode!r}, dropout={self.dropout}, zero_padding={self.zero_padding}"
