"""Exporting one GRU or LSTM layer, in one direction or both: as ONNX's own operator if it fits, or else as a loop."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmc import private, tracing
from fastmc.cells import Cell
from fastmc.exporting.time_loop import masked_step, time_loop
from fastmc.tracing import dense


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
    """Run a layer as ONNX's `GRU`, `LSTM` or `RNN`. This needs an ONNX exporter, no `reset` and no projection."""
    (steps, batch, _), num_directions, size = layer.input.shape, len(layer.directions), int(layer.state[0].shape[2])

    onnx = layer.cell.onnx
    assert onnx is not None

    def stacked(*names: str) -> Tensor:
        weights = [getattr(direction, name) for direction in layer.directions for name in names]
        return private.as_constant(partial(_in_onnx_order, onnx.gate_order, num_directions), weights)

    weights = stacked("weight_ih"), stacked("weight_hh"), stacked("bias_ih", "bias_hh")
    inputs = [layer.input, *weights, None if layer.lengths is None else layer.lengths.int(), *layer.state]
    attributes: dict[str, Any] = {
        "hidden_size": size,
        "direction": "bidirectional" if num_directions == 2 else "forward",
    }
    attributes |= onnx.attributes
    # OpenVINO's fastest kernel ignores the lengths if sizes are dynamic. It is not chosen for an operator with a clip,
    # and one that is this large changes no result.
    attributes |= {} if layer.lengths is None else {"clip": 1e30}
    if tracing.exporter() == "jit":
        states, *final = _TracedOperator.apply(_Operator(onnx.name, layer, attributes), *inputs)
    else:
        shapes = [(steps, num_directions, batch, size), *(x.shape for x in layer.state)]
        states, *final = torch.onnx.ops.symbolic_multi_out(
            onnx.name, inputs, attributes, dtypes=[layer.input.dtype] * len(shapes), shapes=shapes
        )
    if not layer.input.is_cpu:  # Torch's placeholder for the operator returns CPU tensors.
        states, *final = (y.to(layer.input.device) for y in (states, *final))
    return [states.squeeze(1) if num_directions == 1 else dense(states.transpose(1, 2)).flatten(2), *final]


def _in_onnx_order(order: tuple[int, ...], directions: int, weights: list[Tensor]) -> Tensor:
    size, *rest = map(int, weights[0].shape)
    size //= len(order)
    blocks = [x[block * size : (block + 1) * size] for x in weights for block in order]
    return torch.cat(blocks).reshape(directions, -1, *rest)


@dataclass
class _Operator:
    name: str
    layer: Layer
    attributes: dict[str, Any]


class _TracedOperator(torch.autograd.Function):
    """The operator for `dynamo=False`. `forward` gives the example's values, and `symbolic` is what the file holds."""

    @staticmethod
    def forward(ctx: Any, operator: _Operator, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        with private.tracing_paused():
            states, *final = as_loop(operator.layer)
            states = states.unflatten(2, (len(operator.layer.directions), -1)).transpose(1, 2)
        return tuple(y.clone() for y in (states, *final))  # The tracer needs to see an operator that makes each result.

    @staticmethod
    def symbolic(graph: Any, operator: _Operator, *inputs: Any) -> Any:
        typed = {f"{name}_{type(value).__name__[0]}": value for name, value in operator.attributes.items()}
        return graph.op(operator.name, *inputs, outputs=1 + len(operator.layer.state), **typed)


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
    weights = [x for x in (direction.weight_hh, direction.bias_hh, direction.weight_hr) if x is not None]
    projected = F.linear(dense(input), direction.weight_ih, direction.bias_ih)
    return time_loop(masked_step(cell, direction.weight_hr is not None), state, projected, flags, weights)
