"""Dropout modules on our own generator."""

import torch
from torch import Tensor
from torch.nn import Module

from fastmc.ops.dropout import dropout


def dropped(module: Module, x: Tensor, *, residual: Tensor | None = None, relu: bool = False) -> Tensor:
    """`residual + module(relu(x))`, in one pass if `module` is a plain `Dropout`."""
    if type(module) is torch.nn.Dropout:
        return dropout(x, module.p, module.training, residual=residual, relu=relu)
    output: Tensor = module(x.relu() if relu else x)
    return output if residual is None else residual + output
