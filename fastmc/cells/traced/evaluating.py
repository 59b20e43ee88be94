"""Runs a cell's graph in plain PyTorch. This defines its operations, and gives `scan` its second derivatives."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmc.cells.traced.graph import Graph, Node

_ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    "where": lambda a, b, c: torch.where(a != 0, b, c),
    "equal": torch.eq,
    "logsigmoid": F.logsigmoid,
    "detach": Tensor.detach,
    "join": lambda *pieces: torch.cat(pieces, 1),
}


def step(graph: Graph, operands: Sequence[Tensor], state: Tensor) -> Tensor:
    """Return the next state. An operand that is an input is given for this step alone."""
    values: dict[int, Tensor] = {}
    for index in sorted(graph.needed_by([graph.next_state])):
        node = graph.nodes[index]
        args = [values[x.node].narrow(1, x.start, x.width) for x in node.args]
        values[index] = _evaluate(node, args, operands, state).to(state.dtype)
    return values[graph.next_state.node].narrow(1, *graph.next_state[1:])


def _evaluate(node: Node, args: list[Tensor], operands: Sequence[Tensor], state: Tensor) -> Tensor:
    operation, shape = node.operation, (state.shape[0], node.width)
    if operation == "state":
        return state
    if operation == "constant":
        return state.new_ones(()).mul(node.detail).expand(shape)
    if operation in ("input", "vector", "product"):
        operand: Tensor = operands[node.detail]
        return F.linear(args[0], operand) if operation == "product" else operand.expand(shape)
    if operation in ("sum", "max"):
        return (torch.sum if operation == "sum" else torch.amax)(args[0].unflatten(1, (node.width, node.detail)), 2)
    if operation == "repeat":
        return args[0].repeat_interleave(node.detail, 1)
    if operation == "inverse_std":
        size, eps = node.detail
        return (torch.unflatten(args[0], 1, (-1, size)) - args[1].unsqueeze(2)).square().mean(2).add(eps).rsqrt()
    if operation == "standardise":
        return ((torch.unflatten(args[0], 1, (-1, node.detail)) - args[1].unsqueeze(2)) * args[2].unsqueeze(2)).flatten(
            1
        )
    if operation == "gather":
        return args[0][:, list(node.detail)]
    return (_ELEMENTWISE.get(operation) or getattr(torch, operation))(*args)
