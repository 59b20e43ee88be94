"""BiDAF's similarity function as a module that owns its weights."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fastmc.nn.factory import Device, empty_parameter
from fastmc.ops.trilinear_similarity import trilinear_similarity
from fastmc.runtime.arguments import check_positive


def reset_similarity_weight(weight: Tensor) -> None:
    """Initialise `weight` as Glorot (Xavier) uniform does a linear layer from `len(weight)` inputs to one score."""
    torch.nn.init.xavier_uniform_(weight.detach().unsqueeze(0))


class TrilinearSimilarity(torch.nn.Module):
    """BiDAF's similarity score for every pair of a context position and a query position.

    This is `fastmc.trilinear_similarity` with its parameters: `weight`, `[3D]`, and `bias`, `[1]`.

    Args:
        width: The width `D` of the context and of the query.
        bias: Whether to add a learned number to every score.
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Example:
        >>> import torch
        >>> import fastmc
        >>> similarity = fastmc.nn.TrilinearSimilarity(4)
        >>> similarity.weight.shape
        torch.Size([12])
    """

    def __init__(
        self, width: int, bias: bool = True, *, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        width = check_positive("TrilinearSimilarity", "width", width)
        self.width = width
        self.weight = empty_parameter(3 * width, device=device, dtype=dtype)
        self.bias = empty_parameter(1, device=device, dtype=dtype) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw `weight` from Glorot's uniform distribution, and set `bias` to zero."""
        reset_similarity_weight(self.weight)
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def forward(self, context: Tensor, query: Tensor) -> Tensor:
        """Score every pair of a context position and a query position.

        Args:
            context: The context, `[B,T,D]`.
            query: The query, `[B,J,D]`.

        Returns:
            The scores, `[B,T,J]`.

        Example:
            >>> import torch
            >>> import fastmc
            >>> fastmc.nn.TrilinearSimilarity(4)(torch.randn(2, 5, 4), torch.randn(2, 3, 4)).shape
            torch.Size([2, 5, 3])
        """
        return trilinear_similarity(context, query, self.weight, self.bias)

    if TYPE_CHECKING:
        __call__ = forward  # torch declares `__call__` as returning Any

    def extra_repr(self) -> str:
        return f"{self.width}, bias={self.bias is not None}"
