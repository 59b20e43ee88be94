"""The adapter for the `AttentionGRU` of DMN+, which is `gated_gru` in mode "agru"."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear

from fastmc.adapters.adapter import Arguments, OutsideAdapter
from fastmc.adapters.families.shapes import has_shape, shape_at
from fastmc.adapters.probe.inputs import ProbeInputs
from fastmc.ops.gated_gru import gated_gru


class _AttentionGRU(OutsideAdapter):
    name = "DMN+ AttentionGRU"
    class_names = ("AttentionGRU",)
    arity = 2
    linears = ("AGRUCell.Wr", "AGRUCell.Ur", "AGRUCell.W", "AGRUCell.U")

    def recognises(self, module: Any) -> bool:
        return all(len(shape_at(module, f"{path}.weight")) == 2 for path in self.linears)

    def probe_calls(self, module: Any, probe: ProbeInputs) -> Iterator[Arguments]:
        yield probe.sequences(module.AGRUCell.W.in_features), probe.gates()

    def covers(self, module: Any, args: Arguments) -> bool:
        facts, gate = args
        return has_shape(facts, None, None, None) and has_shape(gate, *facts.shape[:2]) and facts.shape[1] > 0

    def run(self, module: Any, args: Arguments) -> Tensor:
        (facts, gate), cell = args, module.AGRUCell
        (weight_ih, bias_ih), (weight_hh, bias_hh) = _stacked(cell.Wr, cell.W), _stacked(cell.Ur, cell.U)
        last: Tensor = gated_gru(facts, gate, weight_ih, weight_hh, bias_ih, bias_hh, mode="agru")
        return last.to(weight_hh.dtype)  # Under autocast, the original's state stays in the weights' dtype.


def _stacked(*layers: Linear) -> tuple[Tensor, Tensor]:
    """The weights and the biases of `layers`, concatenated into the op's blocks of rows."""
    biases: list[Tensor] = [x.weight.new_zeros(x.out_features) if x.bias is None else x.bias for x in layers]
    return torch.cat([x.weight for x in layers]), torch.cat(biases)


ADAPTERS = (_AttentionGRU(),)
