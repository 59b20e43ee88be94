"""`TrilinearSimilarity`."""

import torch
from torch import Tensor

from fastmc.nn.factory import Device, empty_parameter
from fastmc.ops.arguments import check_positive
from fastmc.ops.trilinear_similarity import trilinear_similarity


def reset_similarity_weight(weight: Tensor) -> None:
    """Glorot's uniform start for a layer from `len(weight)` inputs to one score."""
    torch.nn.init.xavier_uniform_(weight.detach().unsqueeze(0))


class TrilinearSimilarity(torch.nn.Module):
    """Scores [B,T,J] for a context [B,T,width] and a query [B,J,width]. See `trilinear_similarity`."""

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
        reset_similarity_weight(self.weight)
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def forward(self, context: Tensor, query: Tensor) -> Tensor:
        return trilinear_similarity(context, query, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self.width}, bias={self.bias is not None}"
