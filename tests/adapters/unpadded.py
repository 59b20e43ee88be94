"""Helpers that the tests of `skip_padding` share."""

import copy
from contextlib import contextmanager

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fastmc
from fastmc.runtime import choosing

# True marks the padding.
PADDINGS = {
    "right": torch.arange(6) >= torch.tensor([[6], [4], [1]]),
    "left": torch.arange(6) < torch.tensor([[0], [2], [5]]),
    "holes": torch.tensor([[0, 1, 0, 0, 1, 0], [0, 0, 1, 1, 1, 0], [0, 0, 0, 0, 1, 1]]).bool(),
    "an empty sample": torch.arange(6) >= torch.tensor([[5], [0], [3]]),
}


def skipping(stock):
    """A copy of `stock` in which every stack skips its padding."""
    model = copy.deepcopy(stock)
    report = fastmc.patch(model, skip_padding=True)
    assert any(family.endswith("without padding") for family in report.swapped.values()), report
    assert not report.notes, report
    return model


class _RowCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_probe = choosing.request.name == "reference"
        if func in (torch.ops.aten.native_layer_norm.default, torch.ops.aten.layer_norm.default) and not is_probe:
            self.seen.append(args[0].shape[:-1].numel())
        return func(*args, **kwargs or {})


@contextmanager
def rows_seen():
    """Collect the number of rows in each layer norm, which shows whether the padding was skipped.

    A hook would not do, since it would make the stack run padded.
    """
    with _RowCounter() as counter:
        yield counter.seen


def with_gradients(output, model, *inputs):
    leaves = [*inputs, *model.parameters()]
    return output, torch.autograd.grad(output.sin().sum(), leaves, materialize_grads=True)


class LowRank(nn.Module):
    """A linear layer with a LoRA branch."""

    def __init__(self, base):
        super().__init__()
        self.base, self.dropout = base, nn.Dropout(0.0)
        self.down = nn.Parameter(torch.randn(base.in_features, 2) / 3)
        self.up = nn.Linear(2, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.dropout(x) @ self.down)
