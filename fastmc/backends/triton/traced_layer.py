"""Runs a recurrent layer that has no hand-written kernel as a `scan` for each direction.

Those layers are the RNN and the LSTM with a projection.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastmc.backends.calls import Recurrent, Scan
from fastmc.backends.triton import traced_scan
from fastmc.backends.triton.sequences import padded_rows
from fastmc.cells.traced.graph import Graph


@functools.cache
def _program(cell: str, inputs: int, size: int, proj_size: int, has_bias: bool) -> str:
    """The graph of one step. Its operands are the input, and then one direction's parameters in torch's order."""
    graph, output_width, gates_width = Graph(), proj_size or size, 4 * size if proj_size else size
    do, state = graph.apply, graph.add("state", proj_size + size)
    x = graph.add("product", gates_width, [graph.add("input", inputs, (), 0)], 1)
    for index in (3, 4) if has_bias else ():
        x = do("add", x, graph.add("vector", gates_width, (), index))
    gates = do("add", x, graph.add("product", gates_width, [graph.cut(state, 0, output_width)], 2))
    if proj_size:
        input_gate, forget_gate, candidate, output_gate = (graph.cut(gates, i * size, size) for i in range(4))
        kept = do("multiply", do("sigmoid", forget_gate), graph.cut(state, proj_size, size))
        c = do("add", kept, do("multiply", do("sigmoid", input_gate), do("tanh", candidate)))
        h = do("multiply", do("sigmoid", output_gate), do("tanh", c))
        graph.next_state = graph.join([graph.add("product", proj_size, [h], 5 if has_bias else 3), c])
    else:
        graph.next_state = do({"rnn_tanh": "tanh", "rnn_relu": "relu"}[cell], gates)
    graph.output_width = output_width
    return graph.serialised()


def _operands(call: Recurrent, input: Any, weights: Sequence[Any], direction: int) -> tuple[Tensor, ...]:
    count = len(weights) // call.directions
    return call.batch_major(input), *weights[direction * count : (direction + 1) * count]


def _scan(call: Recurrent, state: Tensor, direction: int) -> Scan:
    operands = _operands(call, call.input, call.weights, direction)
    sizes = int(call.input.shape[2]), int(call.hidden_size), call.proj_size  # Widths are never left symbolic.
    program = _program(call.cell, *sizes, call.bias)
    return Scan(state, call.mask, call.reset, operands, program, operands[0].shape[1], direction == 1)


def _empty_state(call: Recurrent, dtype: torch.dtype | None = None) -> Tensor:
    """The rows are padded, so that each direction is aligned at any batch size, and none compiles a kernel again."""
    width = sum(call.state_widths)
    return padded_rows(call.input, call.directions, call.batch, width, dtype=dtype)[..., :width]


def _joined(call: Recurrent, parts: Sequence[Tensor | None]) -> Tensor:
    """Put the parts of a state side by side, with zeros for None."""
    shapes = [(call.directions, call.batch, width) for width in call.state_widths]
    present = [call.input.new_zeros(shape) if x is None else x for x, shape in zip(parts, shapes, strict=False)]
    return present[0] if len(present) == 1 else torch.cat(present, 2)


def _split_into(call: Recurrent, whole: Tensor, parts: Sequence[Tensor | None]) -> None:
    for part, source in zip(parts, whole.split(call.state_widths, 2), strict=False):
        if part is not None:
            part.copy_(source)


def _of_direction(call: Recurrent, states: Any, direction: int) -> Any:
    width = call.state_widths[0]
    return None if states is None else call.batch_major(states).narrow(2, direction * width, width)


def allocate_saved(call: Recurrent) -> list[Tensor]:
    state = _empty_state(call)[0]
    return [
        x for direction in range(call.directions) for x in traced_scan.allocate_saved(_scan(call, state, direction))
    ]


def forward(call: Recurrent, outputs: Sequence[Tensor], saved: Sequence[Tensor]) -> None:
    initial, final, count = _joined(call, [call.h0, call.c0]), _empty_state(call), len(saved) // call.directions
    for direction in range(call.directions):
        results = _of_direction(call, outputs[0], direction), final[direction]
        traced_scan.forward(_scan(call, initial[direction], direction), results, saved[direction * count :][:count])
    _split_into(call, final, outputs[1:])


def backward(call: Recurrent, saved: Sequence[Tensor], output_grads: Sequence[Tensor | None], grads: Recurrent) -> None:
    final_grad, count = _joined(call, output_grads[1:]), len(saved) // call.directions
    initial_grad = _empty_state(call, torch.float32)
    for direction in range(call.directions):
        input_grad = torch.empty_like(grads.input) if direction and grads.input is not None else grads.input
        scan = _scan(call, final_grad[direction], direction)  # Backward reads only the state's shape and dtype.
        operand_grads = _operands(call, input_grad, grads.weights, direction)
        traced_scan.backward(
            scan,
            saved[direction * count :][:count],
            (_of_direction(call, output_grads[0], direction), final_grad[direction]),
            scan._replace(state=initial_grad[direction], operands=operand_grads),
        )
        if input_grad is not grads.input:
            grads.input.add_(input_grad)
    _split_into(call, initial_grad, [grads.h0, grads.c0])
