"""Exporting one GRU or LSTM layer, in one direction or both: as ONNX's own operator if it fits, or else as a loop."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmc.backends.calls import Cell
from fastmc.exporting import cells
from fastmc.exporting.time_loop import time_loop
from fastmc.tracing import dense

# These list torch's blocks of weight rows in the order that ONNX wants: (update, reset, new) for a GRU, and
# (input, output, forget, candidate) for an LSTM.
_ONNX_ORDER = {"gru": (1, 0, 2), "lstm": (0, 3, 1, 2)}


class Direction(NamedTuple):
    """The weights of one direction of a layer."""

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor  # Both biases are zeros if the module has none.
    bias_hh: Tensor
    weight_hr: Tensor | None  # The projection of an LSTM with `proj_size`.


class Layer(NamedTuple):
    """The inputs of one layer with N directions.

    Running it gives the states [T,B,N*H], which are undefined past each sample's length, then the last h [N,B,*], and
    for an LSTM the last c.
    """

    cell: Cell
    input: Tensor  # [T,B,I]
    lengths: Tensor | None  # [B], each at least 1
    reset: Tensor | None  # bool [T,B], False past each length
    state: list[Tensor]  # The initial h, and for an LSTM the initial c, each [N,B,*].
    directions: list[Direction]


def as_onnx_operator(layer: Layer) -> list[Tensor]:
    """Run a layer as ONNX's `GRU` or `LSTM`. This needs the default exporter, no `reset` and no projection."""
    order, (steps, batch, _) = _ONNX_ORDER[layer.cell], layer.input.shape
    num_directions, size = len(layer.directions), int(layer.state[0].shape[2])
    rows = torch.tensor([block * size + row for block in order for row in range(size)], device=layer.input.device)

    def stacked(name: str) -> Tensor:
        # A runtime folds these operators into constants when it loads the file.
        return torch.stack([getattr(direction, name) for direction in layer.directions]).index_select(1, rows)

    weights = stacked("weight_ih"), stacked("weight_hh"), torch.cat([stacked("bias_ih"), stacked("bias_hh")], 1)
    attributes = {"hidden_size": size, "direction": "bidirectional" if num_directions == 2 else "forward"}
    states, *final = torch.onnx.ops.symbolic_multi_out(
        layer.cell.upper(),
        [layer.input, *weights, None if layer.lengths is None else layer.lengths.int(), *layer.state],
        attributes | ({"linear_before_reset": 1} if layer.cell == "gru" else {}),
        dtypes=[layer.input.dtype] * (1 + len(layer.state)),
        shapes=[(steps, num_directions, batch, size), *(x.shape for x in layer.state)],
    )
    if not layer.input.is_cpu:  # Torch's placeholder for the operator returns CPU tensors.
        states, *final = (y.to(layer.input.device) for y in (states, *final))
    return [states.squeeze(1) if num_directions == 1 else dense(states.transpose(1, 2)).flatten(2), *final]


def as_loop(layer: Layer) -> list[Tensor]:
    """Run a layer as one `time_loop` for each direction."""
    input, widths = layer.input, [int(x.shape[2]) for x in layer.state]
    keep = input.new_ones(input.shape[:2], dtype=torch.bool)
    if layer.lengths is not None:
        keep = torch.arange(input.shape[0], device=input.device).unsqueeze(1) < layer.lengths
        # The padding may hold NaN, which would reach the weights' gradients even when multiplied by zero.
        input = torch.where(keep.unsqueeze(2), input, 0)
    reset = torch.zeros_like(keep) if layer.reset is None else layer.reset
    initial, histories, finals = torch.cat(layer.state, 2), [], []
    for index, direction in enumerate(layer.directions):
        if index == 1:
            # Going backward, the state is cleared after the step that has the reset.
            input, keep = input.flip(0), keep.flip(0)
            reset = torch.cat([torch.zeros_like(reset[:1]), reset.flip(0)[:-1]])
        last, history = _one_direction(layer.cell, direction, initial[index], input, torch.stack([keep, reset], 2))
        history = history[:, :, : widths[0]]
        histories.append(history.flip(0) if index == 1 else history)
        finals.append(last)
    return [torch.cat(histories, 2), *torch.stack(finals).split(widths, 2)]


def _one_direction(cell: Cell, direction: Direction, state: Tensor, input: Tensor, flags: Tensor) -> list[Tensor]:
    input = dense(input)
    if cell == "gru":
        projected = F.linear(input, direction.weight_ih, direction.bias_ih)
        return time_loop(cells.gru, state, projected, flags, [direction.weight_hh, direction.bias_hh])
    projected = F.linear(input, direction.weight_ih, direction.bias_ih + direction.bias_hh)
    if direction.weight_hr is None:
        return time_loop(cells.lstm, state, projected, flags, [direction.weight_hh])
    return time_loop(cells.projected_lstm, state, projected, flags, [direction.weight_hh, direction.weight_hr])
