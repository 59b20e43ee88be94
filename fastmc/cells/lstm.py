"""The LSTM, with its gates in torch's order: input, forget, candidate and output."""

import torch
from torch import Tensor

from fastmc.cells.record import Cell, OnnxOperator


def _lstm(x: Tensor, u: Tensor, state: list[Tensor], gate: Tensor) -> list[Tensor]:
    input_gate, forget_gate, candidate, output_gate = (x + u).chunk(4, 1)
    c = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * candidate.tanh()
    return [output_gate.sigmoid() * c.tanh(), c]


CELLS = (
    Cell(
        "lstm",
        4,
        _lstm,
        ("h", "c"),
        torch_kernel=torch.lstm,
        torch_step=torch.lstm_cell,
        onnx=OnnxOperator("LSTM", (0, 3, 1, 2), {}),
    ),
)
