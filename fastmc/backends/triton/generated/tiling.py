"""Cuts the values of a step into tiles, each of which is one Triton tensor.

Triton cannot slice a tensor that is in registers. So a value is cut wherever some operation starts or ends a slice of
it, and so is every value that lines up with it. The product of an LSTM's state, for example, becomes a tile for each
gate.
"""

from itertools import accumulate, pairwise

from fastmc.backends.triton.generated.splitting import Split
from fastmc.cells.traced.graph import Node, Slice, Unfusable

WIDEST_TILE = 1024
_MOST_TILES = 2000  # in both passes together. More would take minutes to compile.
# The columns of these operations' results do not line up with those of their arguments.
ACROSS_COLUMNS = ("product", "input_grad", "sum", "max", "repeat", "gather", "scatter")


def padded(width: int) -> int:
    """The size of the tensor that holds `width` columns, since Triton's sizes are powers of two."""
    return 1 << (width - 1).bit_length()


def is_uniform(node: Node) -> bool:
    """Whether all the columns are equal. One number then stands for any tile of them."""
    return node.operation == "constant" or (node.operation == "repeat" and node.args[0].width == 1)


class Tiling:
    """This raises `Unfusable` if the tiles would be too many or too wide."""

    def __init__(self, split: Split) -> None:
        graph, grads = split.graph, split.grads
        self._edges = [{0, node.width} for node in graph.nodes]
        aligned = [(split.state, graph.next_state), (split.state_grad, grads.state), (split.state, split.state_grad)]
        slices = [graph.next_state, graph.next_state._replace(width=graph.output_width), grads.state]
        slices += [*(x for _, x in grads.rows), *(x for _, *pair in grads.weights for x in pair)]
        for index, node in enumerate(graph.nodes):
            slices += node.args
            if node.operation == "join":
                starts = accumulate([x.width for x in node.args], initial=0)
                aligned += [(Slice(index, start, x.width), x) for start, x in zip(starts, node.args, strict=False)]
            elif node.operation not in ACROSS_COLUMNS:
                aligned += [(Slice(index, 0, node.width), x) for x in node.args]
        for x in [*slices, *(x for x, _ in aligned)]:
            self._edges[x.node] |= {x.start, x.start + x.width}
        self._align([pair for pair in aligned if not is_uniform(graph.nodes[pair[1].node])])
        wholes = [Slice(index, 0, node.width) for index, node in enumerate(graph.nodes) if not is_uniform(node)]
        self.widest = max(tile.width for x in wholes for tile in self.tiles(x))
        if self.widest > WIDEST_TILE:
            raise Unfusable(f"the Triton kernels take widths up to {WIDEST_TILE}")

    def _align(self, pairs: list[tuple[Slice, Slice]]) -> None:
        """Copy each cut to the same column of the other slice in a pair, until there is no new one."""
        count = 0
        while count != (count := sum(len(edges) - 1 for edges in self._edges)):
            if count > _MOST_TILES:
                raise Unfusable("it cuts its features into too many pieces for the Triton kernels")
            for x, y in [*pairs, *(pair[::-1] for pair in reversed(pairs))]:
                self._edges[y.node].update([y.start + tile.start - x.start for tile in self.tiles(x)])

    def tiles(self, x: Slice) -> list[Slice]:
        edges = sorted(edge for edge in self._edges[x.node] if x.start <= edge <= x.start + x.width)
        return [Slice(x.node, start, end - start) for start, end in pairwise(edges)]
