"""Splits a cell's graph into the products that can be taken for all steps at once, and the graph of the time loop."""

from collections.abc import Callable
from typing import NamedTuple

from fastmc.cells.traced.gradients import Gradients, differentiate
from fastmc.cells.traced.graph import Graph, Node, Slice, parse


class Projection(NamedTuple):
    """The product of two operands, an input and a weight. The loop reads it as one more input."""

    input: int
    weight: int
    width: int


class Split(NamedTuple):
    """The loop's operands are those of the call, followed by the results of the projections."""

    graph: Graph  # both passes of one step
    projections: tuple[Projection, ...]
    state: Slice  # the node of the previous state
    state_grad: Slice  # the node of the next state's gradient
    grads: Gradients


def split(program: str, operand_count: int) -> Split:
    source, projections = parse(program), list[Projection]()

    def without_projection(graph: Graph, node: Node, args: list[Slice]) -> Slice | None:
        left = graph.nodes[args[0].node] if node.operation == "product" else None
        if left is None or left.operation != "input" or left.width != args[0].width or left.detail >= operand_count:
            return None
        projections.append(Projection(left.detail, node.detail, node.width))
        return graph.add("input", node.width, (), operand_count + len(projections) - 1)

    forward, _ = _rewritten(source, [], without_projection)
    grads = differentiate(forward)
    roots = [grads.state, *(x for _, x in grads.rows), *(x for _, *pair in grads.weights for x in pair)]
    graph, find = _rewritten(forward, roots, _in_simple_operations)
    rows, weights = [(i, find(x)) for i, x in grads.rows], [(i, find(x), find(y)) for i, x, y in grads.weights]
    state, state_grad = (graph.add(name, graph.next_state.width) for name in ("state", "state_grad"))
    return Split(graph, tuple(projections), state, state_grad, Gradients(find(grads.state), rows, weights))


def _rewritten(
    old: Graph, roots: list[Slice], replace: Callable[[Graph, Node, list[Slice]], Slice | None]
) -> tuple[Graph, Callable[[Slice], Slice]]:
    """Copy what the next state and `roots` need, with a node's replacement in its place wherever there is one."""
    new, places = Graph(), dict[int, Slice]()

    def find(x: Slice) -> Slice:
        return new.cut(places[x.node], x.start, x.width)

    for index in sorted(old.needed_by([old.next_state, *roots])):
        node = old.nodes[index]
        args = [find(x) for x in node.args]
        replacement = new.join(args) if node.operation == "join" else replace(new, node, args)
        places[index] = replacement or new.add(node.operation, node.width, args, node.detail)
    new.next_state, new.output_width = find(old.next_state), old.output_width
    return new, find


def _in_simple_operations(graph: Graph, node: Node, args: list[Slice]) -> Slice | None:
    """Express a norm's operations by sums, repeats and elementwise arithmetic."""
    do = graph.apply

    def mean(x: Slice, size: int) -> Slice:
        return do("multiply", graph.reduce("sum", x, size), 1 / size)

    if node.operation == "detach":  # The gradients have been derived by now.
        return args[0]
    if node.operation == "inverse_std":
        size, eps = node.detail
        centred = do("subtract", args[0], graph.repeat(args[1], size))
        return do("divide", 1, do("sqrt", do("add", mean(do("multiply", centred, centred), size), eps)))
    if node.operation == "standardise":
        x, centre, scale = args[0], *(graph.repeat(y, node.detail) for y in args[1:])
        return do("multiply", do("subtract", x, centre), scale)
    if node.operation == "standardise_grad":
        (grad, y, scale), size = args, node.detail
        centred = do("subtract", grad, graph.repeat(mean(grad, size), size))
        along_y = do("multiply", y, graph.repeat(mean(do("multiply", grad, y), size), size))
        return do("multiply", do("subtract", centred, along_y), graph.repeat(scale, size))
    return None
