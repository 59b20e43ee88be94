"""Rewrites a cell's graph for the interpreter, by merging sums into the products and multiplications that feed them."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import reduce

from fastmc.cells.traced.graph import Graph, Slice

_PRODUCTS = ("product", "input_grad")  # These take an addend as their second argument.


def fused(old: Graph, roots: Iterable[Slice]) -> tuple[Graph, Callable[[Slice], Slice]]:
    """Return a graph with only what `roots` need, and a function that finds each root in it."""
    roots = list(roots)
    needed = sorted(old.needed_by(roots))
    uses = Counter(x.node for x in (*roots, *(y for index in needed for y in old.nodes[index].args)))
    new, places = Graph(), dict[int, Slice]()

    def find(x: Slice) -> Slice:
        return Slice(places[x.node].node, places[x.node].start + x.start, x.width)

    def operation_of(x: Slice) -> str | None:
        """The operation that gives `x`, if nothing else reads its result."""
        node = old.nodes[x.node]
        return node.operation if uses[x.node] == 1 and x.width == node.width else None

    def terms_of(x: Slice) -> list[Slice]:
        return [z for y in old.nodes[x.node].args for z in terms_of(y)] if operation_of(x) == "add" else [x]

    def add_to(total: Slice, x: Slice) -> Slice:
        node, operation = old.nodes[x.node], operation_of(x)
        if operation in _PRODUCTS:
            return new.add(node.operation, node.width, [find(node.args[0]), total], node.detail)
        # A multiplication that the state does not affect is better left outside the time loop.
        if operation == "multiply" and (old.is_recurrent[x.node] or not new.is_recurrent[total.node]):
            return new.apply("multiply_add", *map(find, node.args), total)
        return new.apply("add", total, find(x))

    def order(x: Slice) -> tuple[bool, bool]:
        return old.is_recurrent[x.node], operation_of(x) in (*_PRODUCTS, "multiply")

    for index in needed:
        node = old.nodes[index]
        if node.operation == "detach":
            places[index] = find(node.args[0])
        elif node.operation == "add":
            # A sum is reordered only around a product, whose rounding already depends on how it is divided.
            terms = [y for x in node.args for y in terms_of(x)]
            terms = terms if any(operation_of(x) in _PRODUCTS for x in terms) else list(node.args)
            first, *rest = sorted(terms, key=order)
            places[index] = reduce(add_to, rest, find(first))
        elif node.operation == "join":
            places[index] = new.join([find(x) for x in node.args])
        else:
            places[index] = new.add(node.operation, node.width, map(find, node.args), node.detail)
    return new, find
