"""The GRU, and its three variants in which an attention gate g scales each step's update.

r = sigmoid(x_r + u_r),   z = sigmoid(x_z + u_z),   n = tanh(x_n + r * u_n),   h' = h + rate * (n - h)

The rate is 1 - z in the GRU, g * (1 - z) in "dmn", g * z in "augru", and g in "agru", which has no z.
"""

import torch
from torch import Tensor

from fastmc.cells.record import Cell, OnnxOperator


def _update_and_candidate(x: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
    """Return z and n."""
    x_r, x_z, x_n = x.chunk(3, 1)
    u_r, u_z, u_n = u.chunk(3, 1)
    return (x_z + u_z).sigmoid(), (x_n + (x_r + u_r).sigmoid() * u_n).tanh()


def _gru(x: Tensor, u: Tensor, state: list[Tensor], gate: Tensor) -> list[Tensor]:
    update, candidate = _update_and_candidate(x, u)
    return [candidate + update * (state[0] - candidate)]


def _dmn(x: Tensor, u: Tensor, state: list[Tensor], gate: Tensor) -> list[Tensor]:
    update, candidate = _update_and_candidate(x, u)
    return [torch.lerp(state[0], candidate, gate * (1 - update))]


def _augru(x: Tensor, u: Tensor, state: list[Tensor], gate: Tensor) -> list[Tensor]:
    update, candidate = _update_and_candidate(x, u)
    return [torch.lerp(state[0], candidate, gate * update)]


def _agru(x: Tensor, u: Tensor, state: list[Tensor], gate: Tensor) -> list[Tensor]:
    x_r, x_n = x.chunk(2, 1)
    u_r, u_n = u.chunk(2, 1)
    return [torch.lerp(state[0], (x_n + (x_r + u_r).sigmoid() * u_n).tanh(), gate)]


CELLS = (
    Cell(
        "gru",
        3,
        _gru,
        torch_kernel=torch.gru,
        torch_step=torch.gru_cell,
        onnx=OnnxOperator("GRU", (1, 0, 2), {"linear_before_reset": 1}),
    ),
    Cell("dmn", 3, _dmn, is_gated=True),
    Cell("augru", 3, _augru, is_gated=True),
    Cell("agru", 2, _agru, is_gated=True),
)
