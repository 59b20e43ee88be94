"""Adds the backward pass of one step to a cell's graph. Its nodes read whichever forward nodes they need."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from fastmc.cells.traced.graph import Graph, Node, Slice


class Gradients(NamedTuple):
    state: Slice
    # For each input and each vector, its operand's index and the gradient. A vector's is still to be summed over rows.
    rows: list[tuple[int, Slice]]
    # For each product, its weight's index, its left operand and the gradient of its result.
    weights: list[tuple[int, Slice, Slice]]


def differentiate(graph: Graph) -> Gradients:
    width, output_width = graph.next_state.width, graph.output_width
    needed = sorted(graph.needed_by([graph.next_state]))
    # What each node has received: the first of its columns, and the gradient of the columns from there.
    received: dict[int, list[tuple[int, Slice]]] = defaultdict(list)
    received[graph.next_state.node] += [
        (graph.next_state.start, graph.add("state_grad", width)),
        (graph.next_state.start, graph.add("output_grad", output_width)),
    ]
    state, rows, weights = graph.constant(0, width), [], []
    for index in reversed(needed):
        node = graph.nodes[index]
        grad = _total(graph, received[index], node.width)
        if node.operation == "state":
            state = grad
        elif node.operation in ("input", "vector"):
            rows.append((node.detail, grad))
        elif node.operation == "product":
            weights.append((node.detail, node.args[0], grad))
        if received[index]:
            for arg, arg_grad in zip(node.args, _through(graph, node, Slice(index, 0, node.width), grad), strict=False):
                if arg_grad is not None:
                    received[arg.node].append((arg.start, arg_grad))
    return Gradients(state, rows, weights)


def _total(graph: Graph, parts: Sequence[tuple[int, Slice]], width: int) -> Slice:
    """Add up gradients that each cover some of a node's columns."""
    edges = sorted({0, width, *(start for start, _ in parts), *(start + x.width for start, x in parts)})
    totals = []
    for begin, end in pairwise(edges):
        terms = [graph.cut(x, begin - start, end - begin) for start, x in parts if start <= begin < start + x.width]
        add = functools.partial(graph.apply, "add")
        totals.append(functools.reduce(add, terms) if terms else graph.constant(0, end - begin))
    return graph.join(totals)


def _through(graph: Graph, node: Node, y: Slice, grad: Slice) -> Sequence[Slice | None]:
    """Return the gradients of the arguments of `node`, whose result is `y`. Any that are left out get none."""
    operation, args, do = node.operation, node.args, graph.apply
    if operation in _ELEMENTWISE:
        return _ELEMENTWISE[operation](do, grad, y, *args)
    if operation == "join":
        starts = [sum(x.width for x in args[:position]) for position in range(len(args))]
        return [graph.cut(grad, start, x.width) for start, x in zip(starts, args, strict=True)]
    if operation == "product":
        return [graph.add("input_grad", args[0].width, [grad], node.detail)]
    if operation == "sum":
        return [graph.repeat(grad, node.detail)]
    if operation == "repeat":
        return [graph.reduce("sum", grad, node.detail)]
    if operation == "max":  # As in `torch.amax`, the largest entries share the gradient.
        is_largest = do("equal", args[0], graph.repeat(y, node.detail))
        share = do("divide", grad, graph.reduce("sum", is_largest, node.detail))
        return [do("multiply", is_largest, graph.repeat(share, node.detail))]
    if operation == "standardise":  # This rule covers the paths through the mean and the inverse_std too.
        return [graph.add("standardise_grad", node.width, [grad, y, args[2]], node.detail)]
    if operation == "gather":
        return [graph.add("scatter", args[0].width, [grad], node.detail)]
    assert operation in _NO_GRADIENT, operation
    return []


_Apply = Callable[..., Slice]


def _divide(do: _Apply, grad: Slice, y: Slice, a: Slice, b: Slice) -> list[Slice]:
    quotient = do("divide", grad, b)
    return [quotient, do("multiply", do("multiply", quotient, y), -1)]


def _larger(do: _Apply, grad: Slice, a: Slice, b: Slice) -> list[Slice]:
    """The gradient goes to the larger argument, or half of it to each if they are equal."""
    shared = do("where", do("equal", a, b), do("multiply", grad, 0.5), grad)
    return [do("where", do("less", a, b), 0, shared), do("where", do("less", b, a), 0, shared)]


_NO_GRADIENT = ("state", "input", "vector", "constant", "detach", "less", "less_equal", "equal", "floor", "round")
# Each rule takes the graph's `apply`, the result's gradient, the result and the arguments.
_ELEMENTWISE: dict[str, Callable[..., Sequence[Slice | None]]] = {
    "add": lambda do, grad, y, a, b: [grad, grad],
    "subtract": lambda do, grad, y, a, b: [grad, do("multiply", grad, -1)],
    "multiply": lambda do, grad, y, a, b: [do("multiply", grad, b), do("multiply", grad, a)],
    "divide": _divide,
    "maximum": lambda do, grad, y, a, b: _larger(do, grad, a, b),
    "minimum": lambda do, grad, y, a, b: _larger(do, grad, b, a),
    "where": lambda do, grad, y, a, b, c: [None, do("where", a, grad, 0), do("where", a, 0, grad)],
    "abs": lambda do, grad, y, a: [do("multiply", grad, do("subtract", do("less", 0, a), do("less", a, 0)))],
    "sqrt": lambda do, grad, y, a: [do("divide", grad, do("add", y, y))],
    "exp": lambda do, grad, y, a: [do("multiply", grad, y)],
    "expm1": lambda do, grad, y, a: [do("multiply", grad, do("add", y, 1))],
    "log": lambda do, grad, y, a: [do("divide", grad, a)],
    "log1p": lambda do, grad, y, a: [do("divide", grad, do("add", a, 1))],
    "sigmoid": lambda do, grad, y, a: [do("sigmoid_grad", grad, y)],
    "tanh": lambda do, grad, y, a: [do("tanh_grad", grad, y)],
    "relu": lambda do, grad, y, a: [do("where", y, grad, 0)],
    "logsigmoid": lambda do, grad, y, a: [do("multiply", grad, do("sigmoid", do("multiply", a, -1)))],
    "erf": lambda do, grad, y, a: [
        do("multiply", do("divide", grad, do("exp", do("multiply", a, a))), 2 / math.sqrt(math.pi))
    ],
    "sin": lambda do, grad, y, a: [do("multiply", grad, do("cos", a))],
    "cos": lambda do, grad, y, a: [do("multiply", do("multiply", grad, do("sin", a)), -1)],
}
