"""The record that describes a recurrent cell to the ops, the reference, the stock loop and the exporters."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

# A step maps `(x, u, state, gate)` to the next state. x = W_ih input + b_ih and u = W_hh h + b_hh are the projections,
# each [B, gates * H]. The state is a list that starts with h. `gate` [B,1] is read only by a cell that `is_gated`.
# TorchScript compiles a step for export, so it needs type annotations, and may use only its arguments and torch.
Step = Callable[[Tensor, Tensor, list[Tensor], Tensor], list[Tensor]]


class CellWeights(NamedTuple):
    """The parameters of one cell, named as in `torch.nn.GRUCell`."""

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None = None
    bias_hh: Tensor | None = None


class OnnxOperator(NamedTuple):
    name: str
    gate_order: tuple[int, ...]  # torch's blocks of weight rows, in the order that ONNX wants
    attributes: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Cell:
    name: str  # The kernels know a cell by this name.
    gates: int  # The number of blocks of H rows in each weight.
    step: Step
    state: tuple[str, ...] = ("h",)
    is_gated: bool = False  # Whether an attention gate scales each step's update. A gate of 0 must change nothing.
    torch_kernel: Callable[..., Any] | None = None  # Torch's function for a whole stack, such as `torch.gru`.
    torch_step: Callable[..., Any] | None = None  # Torch's function for one step, such as `torch.gru_cell`.
    onnx: OnnxOperator | None = None  # Without one, an exported file has a loop.

    def apply(self, weights: CellWeights, input: Tensor, state: list[Tensor]) -> list[Tensor]:
        """Take one whole step, with its projections, of a cell that has no attention gate."""
        x = F.linear(input, weights.weight_ih, weights.bias_ih)
        return self.step(x, F.linear(state[0], weights.weight_hh, weights.bias_hh), state, x)
