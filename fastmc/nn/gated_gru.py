"""`GatedGRU`."""

from typing import Any

import torch
from torch import Tensor

from fastmc.nn.factory import Device, empty_parameter
from fastmc.ops.arguments import check_choice, check_positive
from fastmc.ops.gated_gru import MODES, gated_gru


class GatedGRU(torch.nn.Module):
    """An attention-gated GRU over a whole sequence. See `gated_gru`.

    The parameters are those of `torch.nn.GRUCell`; mode "agru" has no update block.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        *,
        mode: str = "dmn",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_positive("GatedGRU", "input_size", input_size)
        check_positive("GatedGRU", "hidden_size", hidden_size)
        check_choice("GatedGRU", "mode", mode, MODES)
        self.input_size, self.hidden_size, self.bias, self.mode = input_size, hidden_size, bias, mode
        rows = (2 if mode == "agru" else 3) * hidden_size
        self.weight_ih = empty_parameter(rows, input_size, device=device, dtype=dtype)
        self.weight_hh = empty_parameter(rows, hidden_size, device=device, dtype=dtype)
        self.bias_ih = empty_parameter(rows, device=device, dtype=dtype) if bias else None
        self.bias_hh = empty_parameter(rows, device=device, dtype=dtype) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.hidden_size**-0.5
        for parameter in self.parameters():
            torch.nn.init.uniform_(parameter, -bound, bound)

    def forward(
        self,
        input: Tensor,
        gate: Tensor,
        *,
        mask: Tensor | None = None,
        h0: Tensor | None = None,
        return_states: bool = False,
    ) -> Any:
        weights = self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh
        return gated_gru(input, gate, *weights, mask=mask, h0=h0, mode=self.mode, return_states=return_states)

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}, bias={self.bias}, mode={self.mode!r}"
