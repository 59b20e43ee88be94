"""The cell of torch's RNN, with either of its activations."""

import torch
from torch import Tensor

from fastmc.cells.record import Cell, OnnxOperator


def _tanh(x: Tensor, u: Tensor, state: list[Tensor], gate: Tensor) -> list[Tensor]:
    return [(x + u).tanh()]


def _relu(x: Tensor, u: Tensor, state: list[Tensor], gate: Tensor) -> list[Tensor]:
    return [(x + u).relu()]


CELLS = (
    Cell(
        "rnn_tanh",
        1,
        _tanh,
        torch_kernel=torch.rnn_tanh,
        torch_step=torch.rnn_tanh_cell,
        onnx=OnnxOperator("RNN", (0,), {}),
    ),
    Cell("rnn_relu", 1, _relu, torch_kernel=torch.rnn_relu, torch_step=torch.rnn_relu_cell),
)
