"""Compiles a cell's graph into the code of csrc/cpu/runtime/scan_code.h.

It puts each node in a section, gives each value the smallest space that lasts long enough, and reuses a value's columns
once nothing reads it any more.
"""

import functools
from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastmc.backends.cpu.fusing import fused
from fastmc.cells.traced.gradients import differentiate
from fastmc.cells.traced.graph import Graph, Slice, parse

_NO_SPACE, _SHARED, _TILE, _MEMBER, _CHUNK, _RECORD, _SUMS = _SPACES = range(7)
_START, _BEFORE, _STEP, _AFTER, _FINISH = _SECTIONS = range(5)
_OUTPUTS = -1  # the index by which `read` and `write` name the outputs
_LINE = 16  # floats in the longest vector
_ON_ALL_ROWS = ("product", "input_grad", "weight_grad", "read", "write")
_ON_GROUPS = ("sum", "max", "repeat", "standardise", "standardise_grad")
_READS_ADJACENT = (*_ON_ALL_ROWS, *_ON_GROUPS, "inverse_std", "gather", "scatter", "sum_rows")  # These ignore `step`.
_COSTLY = (
    *("divide", "sqrt", "exp", "expm1", "log", "log1p", "sigmoid", "logsigmoid", "tanh", "erf", "sin", "cos"),
    *("gather", "scatter"),
)
# Repeating one of these takes less time than saving its result and reading that back.
_CHEAP = (
    *("add", "subtract", "multiply", "multiply_add", "maximum", "minimum", "abs", "relu"),
    *("less", "less_equal", "equal", "where", "repeat", "join"),
)
_OPERANDS = ("input", "vector", "constant")


class Assembled(NamedTuple):
    code: Tensor
    record_size: int


@dataclass(eq=False)
class _Buffer:
    size: int  # in floats, with room for whole vectors
    space: int = _NO_SPACE  # Most buffers get theirs once all the instructions are known.
    column: int = 0
    is_uniform: bool = False  # whether one vector stands for all its columns


class _Place(NamedTuple):
    buffer: _Buffer
    start: int = 0


class _Instruction(NamedTuple):
    operation: str
    width: int
    result: _Place | None
    args: list[_Place]
    size: int = 0
    index: Any = 0  # a number, or a list of columns


def _buffer(width: int, space: int = _NO_SPACE, *, overruns: bool = False) -> _Buffer:
    """`overruns` means that a vector may be written at any column, and so may end past the last whole one."""
    return _Buffer(-(-width // _LINE) * _LINE + _LINE * overruns, space)


def _bits(value: float) -> int:
    return int(torch.tensor(value, dtype=torch.float32, device="cpu").view(torch.int32))


@functools.lru_cache(maxsize=256)
def assembled(
    program: str, operations: tuple[str, ...], saves: bool, wanted: tuple[bool, ...] | None = None
) -> Assembled:
    """Compile the forward pass, or with `wanted` the backward pass for those operands. `operations` numbers them."""
    source = parse(program)
    grads = differentiate(source) if saves else None
    backward_roots = (
        []
        if grads is None
        else [
            *source.pieces(grads.state),
            *(x for _, x in grads.rows),
            *(x for _, *pair in grads.weights for x in pair),
        ]
    )
    output = source.cut(source.next_state, 0, source.output_width)
    forward_roots = [*source.pieces(source.next_state), output]
    graph, find = fused(source, [*forward_roots, *backward_roots])

    # What forward saves does not depend on which gradients are wanted later.
    forward = graph.needed_by(map(find, forward_roots))
    backward = graph.needed_by(map(find, backward_roots)) - forward
    read = {x.node for x in map(find, backward_roots)} | {x.node for index in backward for x in graph.nodes[index].args}
    assembler = _Assembler(
        graph, source.next_state.width, _to_save(graph, read & forward), is_backward=wanted is not None
    )
    if grads is None or wanted is None:
        assembler.add_forward([find(x) for x in forward_roots[:-1]], find(output))
    else:
        rows = [(index, find(x)) for index, x in grads.rows if wanted[index]]
        weights = [(index, find(x), find(y)) for index, x, y in grads.weights if wanted[index]]
        vectors = {node.detail for node in source.nodes if node.operation == "vector"}
        assembler.add_backward([find(x) for x in source.pieces(grads.state)], rows, weights, vectors)
    return Assembled(assembler.encode(operations, _work(graph, forward)), assembler.record_size)


def _to_save(graph: Graph, read: set[int]) -> list[int]:
    """Of the forward nodes that backward reads, list those that it cannot cheaply compute from the others."""
    saved, at_hand = [], set()
    for index, node in enumerate(graph.nodes):
        if node.operation in _OPERANDS or (node.operation in _CHEAP and all(x.node in at_hand for x in node.args)):
            at_hand.add(index)
        elif index in read:
            saved.append(index)
            at_hand.add(index)
    return saved


def _work(graph: Graph, forward: set[int]) -> list[int]:
    """The projection, input and hidden sizes of a built-in cell that would be as much work."""
    nodes = [(graph.nodes[index], graph.is_recurrent[index]) for index in forward]
    projection = max(1, sum(x.width * (8 if x.operation in _COSTLY else 1) for x, _ in nodes if x.args) // 12)
    products = [(x.width * x.args[0].width, is_recurrent) for x, is_recurrent in nodes if x.operation == "product"]
    return [
        projection,
        *(sum(size for size, kind in products if kind == wanted) // projection for wanted in (False, True)),
    ]


class _Assembler:
    def __init__(self, graph: Graph, state_width: int, saved: list[int], is_backward: bool) -> None:
        self._graph, self._sections = graph, [list[_Instruction]() for _ in _SECTIONS]
        self._state = _buffer(state_width, _MEMBER, overruns=True)
        self._records = {index: self._new_buffer(index, _RECORD) for index in saved}
        self.record_size = 0
        for buffer in self._records.values():
            buffer.column, self.record_size = self.record_size, self.record_size + buffer.size
        self._buffers = dict(self._records) if is_backward else {}  # of the nodes that have been computed

    def add_forward(self, next_state: list[Slice], output: Slice) -> None:
        graph = self._graph
        for index in sorted(graph.needed_by([*next_state, output])):
            self._compute(index, _STEP if graph.is_recurrent[index] else _BEFORE)
        self._emit(_AFTER, "write", output.width, None, [self._lasting(output)], index=_OUTPUTS)
        self._keep(next_state)

    def add_backward(
        self,
        state_grad: list[Slice],
        rows: list[tuple[int, Slice]],
        weights: list[tuple[int, Slice, Slice]],
        vectors: set[int],
    ) -> None:
        """Only what the state's gradient needs is in the time loop. Each other gradient is used once it is ready."""
        self._compute_all(state_grad, _STEP)
        for index, x, grad in weights:
            self._compute_all([x, grad], _AFTER)
            self._emit(_AFTER, "weight_grad", grad.width, None, [self._lasting(x), self._lasting(grad)], index=index)
        for index, grad in rows:
            self._compute_all([grad], _AFTER)
            if index in vectors:
                sums = _Place(_buffer(grad.width, _SUMS))
                self._emit(_AFTER, "sum_rows", grad.width, sums, [self._lasting(grad)])
                self._emit(_FINISH, "write", grad.width, None, [sums], index=index)
            else:
                self._emit(_AFTER, "write", grad.width, None, [self._lasting(grad)], index=index)
        self._keep(state_grad)

    def _compute_all(self, roots: list[Slice], section: int) -> None:
        needed, pending = set(), [x.node for x in roots]
        while pending:
            if (index := pending.pop()) not in needed and index not in self._buffers:
                needed.add(index)
                pending += [x.node for x in self._graph.nodes[index].args]
        for index in sorted(needed):
            self._compute(index, section)

    def _new_buffer(self, index: int, space: int = _NO_SPACE) -> _Buffer:
        node = self._graph.nodes[index]
        if node.operation == "constant" or (node.operation == "repeat" and node.args[0].width == 1):
            return _Buffer(_LINE, space, is_uniform=True)
        return _buffer(node.width, space, overruns=node.operation in ("join", *_ON_GROUPS[2:]))

    def _place(self, x: Slice) -> _Place:
        return _Place(self._buffers[x.node], x.start)

    def _lasting(self, x: Slice) -> _Place:
        """The place of `x` for an instruction that may run after the state has been overwritten."""
        if (place := self._place(x)).buffer is not self._state:
            return place
        copy = _Place(_buffer(x.width))
        self._emit(_STEP, "copy", x.width, copy, [place])
        return copy

    def _compute(self, index: int, section: int) -> None:
        node = self._graph.nodes[index]
        operation, width = node.operation, node.width
        if operation in ("state", "state_grad") and index not in self._records:
            self._buffers[index] = self._state
            return
        is_shared = operation in ("constant", "vector")
        if operation == "add" and all(self._buffers[x.node].space == _SHARED for x in node.args):
            is_shared, section = True, _START  # such as the sum of two biases
        buffer = self._records.get(index) or self._new_buffer(index, _SHARED if is_shared else _NO_SPACE)
        result = _Place(buffer)
        args = [self._lasting(x) if section == _AFTER else self._place(x) for x in node.args]
        self._buffers[index] = buffer
        if operation == "state":
            self._emit(_STEP, "copy", width, result, [_Place(self._state)])
        elif operation == "constant":
            self._emit(_START, "fill", _LINE, result, [], index=_bits(node.detail))
        elif operation in ("vector", "input", "output_grad"):
            section = _START if is_shared else _BEFORE if section == _STEP else section
            self._emit(section, "read", width, result, [], index=_OUTPUTS if node.detail is None else node.detail)
        elif operation == "join":
            for x, arg, start in zip(
                node.args, args, accumulate([x.width for x in node.args], initial=0), strict=False
            ):
                self._emit(section, "copy", x.width, _Place(buffer, start), [arg])
        elif buffer.is_uniform:
            self._emit(section, "repeat", 1, result, args, size=1)
        elif operation == "inverse_std":
            self._emit(section, operation, width, result, args, node.detail[0], _bits(node.detail[1]))
        elif operation in _ON_GROUPS:
            self._emit(section, operation, width, result, args, size=node.detail)
        else:
            self._emit(section, operation, width, result, args, node.args[0].width, node.detail or 0)

    def _emit(
        self,
        section: int,
        operation: str,
        width: int,
        result: _Place | None,
        args: list[_Place],
        size: int = 0,
        index: Any = 0,
    ) -> None:
        if operation in _READS_ADJACENT:
            args = [self._spread(section, x, self._widest) if x.buffer.is_uniform else x for x in args]
        self._sections[section].append(_Instruction(operation, width, result, args, size, index))

    @functools.cached_property
    def _widest(self) -> int:
        return max(node.width for node in self._graph.nodes)

    def _spread(self, section: int, x: _Place, width: int) -> _Place:
        """Copy a uniform value into as many columns as an instruction can read."""
        self._sections[section].append(_Instruction("copy", width, copy := _Place(_buffer(width)), [x]))
        return copy

    def _keep(self, pieces: list[Slice]) -> None:
        """End the step by overwriting the state. The pieces go in order, since each may overrun into the next."""
        places = [self._lasting(x) for x in pieces]
        for x, place, start in zip(pieces, places, accumulate([x.width for x in pieces], initial=0), strict=False):
            self._emit(_STEP, "copy", x.width, _Place(self._state, start), [place])

    def _allocate(self) -> list[int]:
        """Give each buffer its space and its column, and return the spaces' widths."""
        uses: dict[_Buffer, list[tuple[int, int, int]]] = defaultdict(list)  # a position, a section and a series
        position = series = 0
        for section, instructions in enumerate(self._sections):
            series += 1
            for instruction in instructions:
                # A series of row operations runs tile by tile. Any other instruction interrupts it.
                series += (interrupts := instruction.operation in _ON_ALL_ROWS)
                for place in filter(None, [instruction.result, *instruction.args]):
                    uses[place.buffer].append((position, section, series))
                position, series = position + 1, series + interrupts
        widths = [0] * len(_SPACES)
        widths[_MEMBER], widths[_RECORD] = self._state.size, self.record_size
        slots: list[tuple[_Buffer, int]] = []  # each slot's latest buffer, and the position of that one's last use
        for buffer, used in uses.items():
            if buffer is self._state or buffer.space == _RECORD:
                continue
            is_temporary = buffer.space == _NO_SPACE
            if is_temporary:
                in_one_series, in_the_step = used[0][2] == used[-1][2], used[0][1] == used[-1][1] == _STEP
                is_whole = self._flat[used[0][0]].operation in _ON_ALL_ROWS
                buffer.space = _TILE if in_one_series and not is_whole else _MEMBER if in_the_step else _CHUNK
            free = [x for x in slots if (x[0].space, x[0].size) == (buffer.space, buffer.size) and x[1] < used[0][0]]
            if free:
                buffer.column = free[-1][0].column
                slots.remove(free[-1])
            else:
                buffer.column, widths[buffer.space] = widths[buffer.space], widths[buffer.space] + buffer.size
            slots += [(buffer, used[-1][0])] * is_temporary
        return [
            width + _LINE * (space != _RECORD) for space, width in enumerate(widths)
        ]  # A read may overrun the last.

    @functools.cached_property
    def _flat(self) -> list[_Instruction]:
        return [x for section in self._sections for x in section]

    def encode(self, operations: tuple[str, ...], work: list[int]) -> Tensor:
        words = [*self._allocate(), *accumulate(map(len, self._sections), initial=0), *work]
        lists: list[int] = []
        for operation, width, result, args, size, index in self._flat:
            if isinstance(index, tuple):
                first = len(lists)
                lists += index
                index = first
            words += [operations.index(operation), width, size, index]
            for place in [result, *args, None, None, None][:4]:
                if place is None:
                    words += [_NO_SPACE, 0, 0]
                else:
                    step = int(not place.buffer.is_uniform)
                    words += [place.buffer.space, place.buffer.column + place.start * step, step]
        with torch.inference_mode(False):
            return torch.tensor(words + lists, dtype=torch.int32, device="cpu")
