"""The graph of one step of a traced cell. Each node gives a row of floats for each sample."""

import functools
import json
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple


class Unfusable(Exception):
    """The cell must run as a plain loop. The message completes the sentence "it cannot be fused, since ..."."""


class Slice(NamedTuple):
    """Some adjacent columns of a node's row."""

    node: int
    start: int
    width: int


class Node(NamedTuple):
    """An operation of csrc/cpu/runtime/scan_code.h, or one of these:

    - "state", the parts of the previous state side by side, and "constant", whose value is its `detail`.
    - "input" and "vector" read the operand `detail`, which has a row for each step, or one row for all.
    - "join" puts its arguments side by side, and "detach" copies one without passing a gradient back.
    - "state_grad" and "output_grad" are what the backward pass starts from.
    """

    operation: str
    width: int
    args: tuple[Slice, ...] = ()
    detail: Any = None  # an operand's index, the size of a group (with an epsilon), a list of columns or a value


class Graph:
    """Nodes in an order in which each follows its arguments. Asking for the same node twice gives the first one."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.is_recurrent: list[bool] = []  # whether each node depends on the state, or on its gradient
        self._indices: dict[tuple[Any, ...], int] = {}
        # These describe the result: the next state, whose first `output_width` columns are the step's output.
        self.next_state, self.output_width = Slice(0, 0, 0), 0

    def add(self, operation: str, width: int, args: Iterable[Slice] = (), detail: Any = None) -> Slice:
        node = Node(operation, width, tuple(args), detail)
        if (key := (*node[:3], repr(detail))) not in self._indices:  # As text, NaN equals NaN, and -0.0 is not 0.0.
            self._indices[key] = len(self.nodes)
            self.nodes.append(node)
            is_source = operation in ("state", "state_grad")
            self.is_recurrent.append(is_source or any(self.is_recurrent[x.node] for x in node.args))
        return Slice(self._indices[key], 0, width)

    def constant(self, value: float, width: int) -> Slice:
        return self.add("constant", width, (), float(value))

    def apply(self, operation: str, *args: Slice | float) -> Slice:
        """Add an elementwise operation. A number stands for a row of that constant."""
        width = next(x.width for x in args if isinstance(x, Slice))
        return self.add(operation, width, [x if isinstance(x, Slice) else self.constant(x, width) for x in args])

    def repeat(self, x: Slice, times: int) -> Slice:
        """Repeat each column of `x`."""
        if times == 1:
            return x
        if (node := self.nodes[x.node]).operation == "constant":
            return self.constant(node.detail, x.width * times)
        return self.add("repeat", x.width * times, [x], times)

    def reduce(self, operation: str, x: Slice, size: int) -> Slice:
        """Take the "sum" or the "max" of each group of `size` adjacent columns."""
        return x if size == 1 else self.add(operation, x.width // size, [x], size)

    def pieces(self, x: Slice) -> list[Slice]:
        """Express `x` as slices of nodes that are not joins."""
        if (node := self.nodes[x.node]).operation != "join":
            return [x]
        pieces = []
        for piece, first in zip(node.args, accumulate([y.width for y in node.args], initial=0), strict=False):
            begin, end = max(x.start - first, 0), min(x.start + x.width - first, piece.width)
            if begin < end:
                pieces.append(Slice(piece.node, piece.start + begin, end - begin))
        return pieces

    def join(self, parts: Sequence[Slice]) -> Slice:
        pieces: list[Slice] = []
        for piece in (y for x in parts for y in self.pieces(x)):
            if pieces and (last := pieces[-1]).node == piece.node and last.start + last.width == piece.start:
                pieces[-1] = last._replace(width=last.width + piece.width)
            else:
                pieces.append(piece)
        return pieces[0] if len(pieces) == 1 else self.add("join", sum(x.width for x in pieces), pieces)

    def cut(self, x: Slice, start: int, width: int) -> Slice:
        """Take some columns of `x`, from the nodes that a join holds if it is one."""
        return self.join([Slice(x.node, x.start + start, width)])

    def needed_by(self, roots: Iterable[Slice]) -> set[int]:
        needed = {x.node for x in roots}
        for index in range(len(self.nodes) - 1, -1, -1):
            if index in needed:
                needed.update(x.node for x in self.nodes[index].args)
        return needed

    def serialised(self) -> str:
        """The graph as text, which a call can hold."""
        return json.dumps([self.nodes, self.next_state, self.output_width], separators=(",", ":"))


def parse(text: str) -> Graph:
    """The inverse of `Graph.serialised`."""
    nodes, next_state, output_width = json.loads(text)
    graph = Graph()
    for operation, width, args, detail in nodes:
        graph.add(operation, width, [Slice(*x) for x in args], tuple(detail) if isinstance(detail, list) else detail)
    graph.next_state, graph.output_width = Slice(*next_state), output_width
    return graph


parsed = functools.lru_cache(maxsize=256)(parse)  # for callers that do not change the graph
