"""Writes the arithmetic of one step as Triton statements, which call `kernels/row_maths.py` and `row_products.py`.

A tile's variable is named after its operation, its node and its first column, such as `sigmoid12_128`.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

from fastmc.backends.triton.generated.splitting import Split
from fastmc.backends.triton.generated.tiling import Tiling, is_uniform, padded
from fastmc.cells.traced.graph import Node, Slice, Unfusable

# Of a thread's 255 registers: the most for weights, and for those together with all else that outlasts a step.
_REGISTERS_FOR_WEIGHTS, _LASTING_REGISTERS = 128, 168
_STREAMED_AT_ONCE = 16  # weights for each thread
_LARGEST_MATCH = 128 * 256  # pairs of columns that one call of `matching_sum` may compare
_MOST_RUNS = 32  # in a tile's list of columns

_ELEMENTWISE = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "tl.div_rn({0}, {1})",
    "less": "tl.where({0} < {1}, 1.0, 0.0)",
    "less_equal": "tl.where({0} <= {1}, 1.0, 0.0)",
    "equal": "tl.where({0} == {1}, 1.0, 0.0)",
    "where": "tl.where({0} != 0, {1}, {2})",
    "relu": "tl.where({0} < 0, 0.0, {0})",
    "sqrt": "tl.sqrt_rn({0})",
    "round": "maths.round_to_even({0})",
    "sigmoid_grad": "{0} * {1} * (1 - {1})",
    "tanh_grad": "{0} * (1 - {1} * {1})",
    **{name: f"maths.{name}({{0}}, {{1}})" for name in ("maximum", "minimum")},
    **{name: f"maths.{name}({{0}})" for name in ("expm1", "log1p", "logsigmoid", "tanh")},
    **{name: f"tl.{name}({{0}})" for name in ("abs", "floor", "exp", "log", "erf", "sin", "cos", "sigmoid")},
}


def columns(start: int, width: int) -> str:
    """The arguments by which the kernels' helpers know a tile: its first column, its width and its padded width."""
    return f"{start}, {width}, {padded(width)}"


class Step:
    """The statements of one pass. `saved` has the column in the records of each node that is read from them."""

    def __init__(self, split: Split, tiling: Tiling, warps: int, saved: dict[int, int]) -> None:
        self._graph, self._tiling, self._threads, self._saved = split.graph, tiling, 32 * warps, saved
        self._names: dict[Slice, str] = {}
        self._uniform: dict[int, str] = {}
        self._free_registers = 0  # for weights
        self.before: list[str] = []  # These run once, before the loop.
        self.fetches: list[tuple[str, str]] = []  # each a variable and its load, with {rows} to fill in
        self.body: list[str] = []
        self.scratch_width = 0

    def name(self, tile: Slice) -> str:
        return self._uniform.get(tile.node) or self._names[tile]

    def tiles(self, x: Slice) -> list[tuple[int, int, str]]:
        """For each tile of `x`: its first column within `x`, its width and its variable."""
        return [(tile.start - x.start, tile.width, self.name(tile)) for tile in self._tiling.tiles(x)]

    def compute(self, roots: Iterable[Slice]) -> None:
        needed = {x.node for x in roots}
        for index in reversed(range(len(self._graph.nodes))):
            if index in needed and index not in self._saved:
                needed.update(x.node for x in self._graph.nodes[index].args)
        lasting = sum(map(self._lasting_registers, needed))
        self._free_registers = min(_REGISTERS_FOR_WEIGHTS, _LASTING_REGISTERS - lasting)
        for index in sorted(needed):
            self._compute(index, self._graph.nodes[index])

    def _lasting_registers(self, index: int) -> int:
        """A loaded value is there for this step and the next. In backward, a vector has the sum of its gradient too."""
        node = self._graph.nodes[index]
        is_loaded = index in self._saved or node.operation in ("input", "output_grad")
        copies = 2 if is_loaded else 1 + bool(self._saved) if node.operation == "vector" else 0
        return copies * sum(
            -(-padded(x.width) // self._threads) for x in self._tiling.tiles(Slice(index, 0, node.width))
        )

    def _compute(self, index: int, node: Node) -> None:
        if node.operation == "constant":
            value = repr(node.detail) if math.isfinite(node.detail) else f'float("{node.detail}")'
            self._uniform[index] = f"constant{index}"
            self.before.append(f"constant{index} = tl.full((1, 1), {value}, tl.float32)")
            return
        if is_uniform(node):
            self._uniform[index] = self.name(node.args[0])
            return
        tiles = self._tiling.tiles(Slice(index, 0, node.width))
        if node.operation == "join":
            self._names.update((tile, self.name(self._graph.pieces(tile)[0])) for tile in tiles)
            return
        self._names.update((tile, f"{node.operation}{index}_{tile.start}") for tile in tiles)
        if node.operation in ("product", "input_grad") and index not in self._saved:
            self._multiply(node, tiles)
            return
        for tile in tiles:
            self._compute_tile(node, tile, self._names[tile])

    def _compute_tile(self, node: Node, tile: Slice, name: str) -> None:
        operation = node.operation
        if tile.node in self._saved:
            self._fetch(name, "scan.activations", self._saved[tile.node] + tile.start, tile.width)
        elif operation in ("input", "output_grad"):
            source = f"io.operands[{node.detail}]" if operation == "input" else "io.outputs"
            self._fetch(name, source, tile.start, tile.width)
        elif operation == "vector":
            self.before.append(f"{name} = read_vector(io.operands[{node.detail}], {columns(*tile[1:])})")
        elif operation in _ELEMENTWISE:
            args = [self.name(Slice(x.node, x.start + tile.start, tile.width)) for x in node.args]
            self.body.append(f"{name} = {_ELEMENTWISE[operation].format(*args)}")
        elif operation in ("sum", "max") and node.width == 1:
            self._reduce(name, operation, node.args[0])
        elif operation in ("sum", "max", "repeat", "gather", "scatter"):
            self._accumulate(name, "max" if operation == "max" else "sum", self._matches(node, tile))
        elif operation not in ("state", "state_grad"):  # The time loop assigns these two.
            raise Unfusable(f"the Triton kernels have no operation {operation!r}")

    def _fetch(self, name: str, source: str, start: int, width: int) -> None:
        self.fetches.append((f"loaded_{name}", f"read({source}, {{rows}}, {columns(start, width)})"))
        self.body.append(f"{name} = loaded_{name}.to(tl.float32)")

    def _accumulate(self, name: str, operation: str, terms: Iterable[str]) -> None:
        first, *others = [*terms] or ["tl.zeros((1, 1), tl.float32)"]
        self.body.append(f"{name} = {first}")
        self.body += [
            f"{name} += {x}" if operation == "sum" else f"{name} = maths.maximum({name}, {x})" for x in others
        ]

    def _reduce(self, name: str, operation: str, x: Slice) -> None:
        """Tiles of one width are combined first, so that their threads exchange only one number."""
        by_width: dict[int, list[str]] = {}
        for _, width, tile in self.tiles(x):
            by_width.setdefault(width, []).append(tile)
        for width, tiles in by_width.items():
            self._accumulate(f"{name}_of_{width}", operation, tiles)
        terms = [f"maths.row_{operation}({name}_of_{width}, {width}, {padded(width)})" for width in by_width]
        self._accumulate(name, operation, terms)

    def _matches(self, node: Node, tile: Slice) -> Iterator[str]:
        """Each column of the argument and of the result has a key. A result takes the columns that have its key."""
        keys, own_keys = list(range(node.args[0].width)), list(range(node.width))
        divisor, own_divisor = 1, 1
        if node.operation == "gather":
            own_keys = node.detail
        elif node.operation == "scatter":
            keys = node.detail
        elif node.operation == "repeat":
            own_divisor = node.detail
        else:
            divisor = node.detail
        own_keys = own_keys[tile.start : tile.start + tile.width]
        function = "matching_max" if node.operation == "max" else "matching_sum"
        for start, width, name in self.tiles(node.args[0]):
            if {key // divisor for key in keys[start : start + width]}.isdisjoint(x // own_divisor for x in own_keys):
                continue
            if padded(width) * padded(tile.width) > _LARGEST_MATCH:
                raise Unfusable("it regroups more features than the Triton kernels can")
            sides = _keys(keys[start : start + width], divisor), _keys(own_keys, own_divisor)
            yield f"maths.{function}({name}, {width}, {sides[0]}, {sides[1]})"

    def _multiply(self, node: Node, tiles: list[Slice]) -> None:
        """The blocks of the weight stay in registers while there are any. Each step streams the others."""
        weight, left, stride = f"io.operands[{node.detail}]", self.tiles(node.args[0]), node.width
        depth, place = node.args[0].width, None
        for tile in tiles:
            name, terms, outputs = self._names[tile], [], columns(*tile[1:])
            for start, width, vector in left:
                registers = -(-padded(width) * padded(tile.width) // self._threads)
                if registers > self._free_registers:
                    place = self._stage(left) if place is None else place
                    at_once = min(
                        max(_STREAMED_AT_ONCE * self._threads // padded(tile.width), 1), padded(depth - start)
                    )
                    inputs = f"{place}, {start}, {depth}, {at_once}"
                    terms.append(f"streamed_product(io.scratch, ends, {weight}, {stride}, {inputs}, {outputs})")
                    break
                self._free_registers -= registers
                held = f"weight_{name}_{start}"
                self.before.append(f"{held} = read_block({weight}, {stride}, {columns(start, width)}, {outputs})")
                terms.append(f"held_product({vector}, {width}, {held}, sample)")
            self._accumulate(name, "sum", terms)

    def _stage(self, tiles: Sequence[tuple[int, int, str]]) -> int:
        """Store a streamed product's left operand in the scratch row, and return its first column there."""
        place = self.scratch_width
        self.body += [f"write(io.scratch, ends, {columns(place + start, width)}, {x})" for start, width, x in tiles]
        self.body.append("tl.debug_barrier()")
        self.scratch_width += sum(width for _, width, _ in tiles)
        return place


def _keys(keys: Sequence[int], divisor: int) -> str:
    """An expression for the tile of `keys // divisor`. It has a term for each run of evenly spaced keys."""
    column, expression, first, runs = f"column_tile(0, {padded(len(keys))})", "", 0, 0
    while first < len(keys):
        spacing = keys[first + 1] - keys[first] if first + 1 < len(keys) else 0
        run = f"{keys[first] - first * spacing} + {column} * {spacing}"
        expression = f"tl.where({column} < {first}, {expression}, {run})" if first else run
        ends = (i for i in range(first + 1, len(keys)) if keys[i] - keys[i - 1] != spacing)
        first, runs = next(ends, len(keys)), runs + 1
    if runs > _MOST_RUNS:
        raise Unfusable("it reorders its features too irregularly for the Triton kernels")
    return expression if divisor == 1 else f"({expression}) // {divisor}"
