"""The `AttentionGRU` of DMN+."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear

from fastmc.adapters.adapter import Arguments, OutsideAdapter
from fastmc.adapters.samples import Samples
from fastmc.adapters.shapes import has_shape, shape_at
from fastmc.ops.gated_gru import gated_gru


class _AttentionGRU(OutsideAdapter):
    name = "DMN+ AttentionGRU"
    class_names = ("AttentionGRU",)
    arity = 2
    linears = ("AGRUCell.Wr", "AGRUCell.Ur", "AGRUCell.W", "AGRUCell.U")

    def recognises(self, module: Any) -> bool:
        return all(len(shape_at(module, f"{path}.weight")) == 2 for path in self.linears)

    def probe_calls(self, module: Any, samples: Samples) -> Iterator[Arguments]:
        yield samples.sequences(module.AGRUCell.W.in_features), samples.gates()

    def covers(self, module: Any, args: Arguments) -> bool:
        facts, gate = args
        return has_shape(facts, None, None, None) and has_shape(gate, *facts.shape[:2]) and facts.shape[1] > 0

    def run(self, module: Any, args: Arguments) -> Tensor:
        (facts, gate), cell = args, module.AGRUCell
        (weight_ih, bias_ih), (weight_hh, bias_hh) = _stacked(cell.Wr, cell.W), _stacked(cell.Ur, cell.U)
        last: Tensor = gated_gru(facts, gate, weight_ih, weight_hh, bias_ih, bias_hh, mode="agru")
        return last.to(weight_hh.dtype)  # under autocast the original's state stays wide


def _stacked(*layers: Linear) -> tuple[Tensor, Tensor]:
    biases: list[Tensor] = [x.weight.new_zeros(x.out_features) if x.bias is None else x.bias for x in layers]
    return torch.cat([x.weight for x in layers]), torch.cat(biases)


ADAPTERS = (_AttentionGRU(),)
