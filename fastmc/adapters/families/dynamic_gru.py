"""Adapters for DIEN's gated GRU over packed sequences, as DeepCTR-Torch, RecBole and FuxiCTR write it.

All three take `(input, gate, h0)`. They expect `h0` with its samples sorted by length, and they assume that the gates
were packed in the same order as the input.
"""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fastmc import tracing
from fastmc.adapters.adapter import Arguments, OutsideAdapter
from fastmc.adapters.families.shapes import has_shape, shape_at
from fastmc.adapters.probe.inputs import BATCH, ProbeInputs
from fastmc.cells import CellWeights
from fastmc.ops.gated_gru import exported_packed_gated_gru, packed_gated_gru


class PackedGatedGRU(OutsideAdapter):
    """What the three packages share. A subclass says where the weights are, and what its `forward` returns."""

    class_names = ("DynamicGRU", "DynamicRNN")
    arity = 3
    matrices: tuple[str, str]  # The paths of the input-to-hidden and the hidden-to-hidden weights.

    def __init__(self, family: str, mode: str) -> None:
        self.name, self.mode = f"{family} ({mode.upper()})", mode

    @abstractmethod
    def weights(self, module: Any) -> CellWeights:
        """The module's weights, with their blocks of rows in the op's order: reset, update, new."""

    def recognises(self, module: Any) -> bool:
        on_input, on_state = (shape_at(module, path) for path in self.matrices)
        return len(on_input) == len(on_state) == 2 and on_input[0] == on_state[0] == 3 * on_state[1]

    def probe_calls(self, module: Any, probe: ProbeInputs) -> Iterator[Arguments]:
        width, size = (shape_at(module, path)[1] for path in self.matrices)
        inputs = probe.packed(probe.sequences(width)), probe.packed(probe.gates())
        yield inputs
        yield *inputs, probe.states(BATCH, size)

    def covers(self, module: Any, args: Arguments) -> bool:
        input, gate, h0 = args
        if not isinstance(input, PackedSequence) or not isinstance(gate, PackedSequence) or input.data.dim() != 2:
            return False
        rows = input.data.shape[0]
        return gate.data.shape in ((rows,), (rows, 1)) and (
            h0 is None or has_shape(h0, int(input.batch_sizes[0]), None)
        )

    def scan(self, module: Any, args: Arguments, dtype: torch.dtype) -> tuple[PackedSequence, Tensor]:
        """The packed states, and the last states sorted by length. Both are cast to `dtype`, even under autocast."""
        input, gate, h0 = args
        if tracing.exporter():
            gate = PackedSequence(gate.data, gate.batch_sizes, input.sorted_indices, input.unsorted_indices)
            return exported_packed_gated_gru(input, gate, self.weights(module), h0, self.mode)
        last, states = packed_gated_gru(input, gate.data.flatten(), self.weights(module), h0, self.mode, True)
        return PackedSequence(states.to(dtype), *input[1:]), last.to(dtype)


class _DeepCTR(PackedGatedGRU):
    matrices = ("rnn.weight_ih", "rnn.weight_hh")

    def recognises(self, module: Any) -> bool:
        return super().recognises(module) and type(module.rnn) is not torch.nn.GRUCell

    def weights(self, module: Any) -> CellWeights:
        cell = module.rnn
        return CellWeights(cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh)

    def run(self, module: Any, args: Arguments) -> PackedSequence:
        return self.scan(module, args, args[0].data.dtype)[0]


class _FuxiCTR(PackedGatedGRU):
    matrices = ("gru_cell.x2h.weight", "gru_cell.h2h.weight")
    linears = ("gru_cell.x2h", "gru_cell.h2h")

    def weights(self, module: Any) -> CellWeights:
        layers = module.gru_cell.x2h, module.gru_cell.h2h
        bias_ih, bias_hh = (None if layer.bias is None else _reset_first(layer.bias) for layer in layers)
        return CellWeights(_reset_first(layers[0].weight), _reset_first(layers[1].weight), bias_ih, bias_hh)

    def covers(self, module: Any, args: Arguments) -> bool:
        # For an input that was already sorted, the original indexes its last state with None, which adds a dimension.
        # Copies may or may not have fixed that, so such a call falls back on the module's own code.
        return super().covers(module, args) and args[0].unsorted_indices is not None

    def run(self, module: Any, args: Arguments) -> tuple[PackedSequence, Tensor]:
        states, last = self.scan(module, args, module.gru_cell.h2h.weight.dtype)
        return states, last.index_select(0, args[0].unsorted_indices)


def _reset_first(x: Tensor) -> Tensor:
    """Reorder FuxiCTR's blocks of rows (update, reset, new) for the op."""
    update, reset, new = x.chunk(3)
    return torch.cat([reset, update, new])


# Copies often change a cell's arithmetic without renaming it, so each mode has an adapter and the probe picks one.
ADAPTERS = (
    *(_DeepCTR("DeepCTR-Torch DynamicGRU or RecBole DynamicRNN", mode) for mode in ("augru", "agru")),
    *(_FuxiCTR("FuxiCTR DynamicGRU", mode) for mode in ("augru", "agru")),
)
