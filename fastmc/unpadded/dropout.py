"""Running a dropout module through our fused dropout op, whose random generator is cheaper than torch's."""

import torch
from torch import Tensor
from torch.nn import Module

from fastmc import user_code
from fastmc.ops.dropout import dropout


def dropped(module: Module, x: Tensor, *, residual: Tensor | None = None, relu: bool = False) -> Tensor:
    """`residual + module(relu(x))`, where the sum and the ReLU are optional. A plain `Dropout` takes one fused pass."""
    if type(module) is torch.nn.Dropout and not user_code.skipped_code(module, torch.nn.Dropout):
        return dropout(x, module.p, module.training, residual=residual, relu=relu)
    output: Tensor = module(x.relu() if relu else x)
    return output if residual is None else residual + output
