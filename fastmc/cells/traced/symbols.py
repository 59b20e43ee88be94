"""Symbolic tensors, which say where each of their elements comes from.

A symbolic tensor is an int64 tensor of *ids*, with the shape of the tensor that it stands for. Every element of every
node has an id for each sample. An operator that only moves elements, such as a view, `cat` or a write into a slice, is
simply run on the ids. Before any arithmetic, the ids are checked to treat all the samples alike, and are turned into
slices of the graph.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastmc.cells.traced.graph import Graph, Slice, Unfusable

_MIXES = "it mixes the samples of a batch"


class Operand(NamedTuple):
    """How to get one of the kernels' operands from the arguments of `scan` and the step's constants."""

    kind: str  # "input", "noise", "vector", "sample", "weight" or "countdown"
    detail: tuple[Any, ...]


class Constant(NamedTuple):
    slot: int
    shape: tuple[int, ...]
    is_frozen: bool = False


class _Block(NamedTuple):
    """A range of ids: a row of `source` for each sample, one number, or the elements of a constant."""

    first: int
    source: Slice | float | Constant


class Symbols:
    def __init__(self, batch: int) -> None:
        self.graph, self.batch = Graph(), batch
        self.operands: list[Operand] = []
        self._blocks: list[_Block] = []
        self._firsts: list[int] = []
        self._next = 0
        self._constants: dict[int, Tensor] = {}

    def operand(self, kind: str, *detail: Any) -> int:
        if Operand(kind, detail) not in self.operands:
            self.operands.append(Operand(kind, detail))
        return self.operands.index(Operand(kind, detail))

    def _new_ids(self, source: Slice | float | Constant, count: int) -> Tensor:
        self._blocks.append(_Block(self._next, source))
        self._firsts.append(self._next)
        self._next += count
        return torch.arange(self._next - count, self._next)

    def ids(self, x: Any) -> Tensor:
        """Make a symbolic tensor of a constant or a number."""
        if isinstance(x, Tensor):
            return x
        if not isinstance(x, Constant):
            return self._new_ids(float(x), 1).view(())
        if x.is_frozen:
            raise Unfusable("it uses a frozen weight other than in a product")
        if x.slot not in self._constants:
            self._constants[x.slot] = self._new_ids(x, math.prod(x.shape)).view(x.shape)
        return self._constants[x.slot]

    def of(self, row: Slice, shape: Sequence[int], inner: int | None = None) -> Tensor:
        """Make a tensor of `shape` from each sample's `row`.

        Its elements, in order, are [outer,B,inner]: in turn `inner` columns of each sample. By default that is all of
        them.
        """
        ids = self._new_ids(row, self.batch * row.width).view(self.batch, -1, inner or row.width)
        return ids.transpose(0, 1).reshape(shape)

    def rows(self, *tensors: Tensor) -> tuple[list[Slice], int]:
        """The inverse of `of`, for some tensors of one shape. It returns their rows, and their common `inner`."""
        count = tensors[0].numel()
        if count == 0 or count % self.batch:
            raise Unfusable(_MIXES if count else "it computes with an empty tensor")
        for inner in (count // self.batch, None):
            inner = inner or self._find_inner(tensors)
            tables = [x.reshape(-1, self.batch, inner).transpose(0, 1).reshape(self.batch, -1) for x in tensors]
            sources = [self._sources(table) for table in tables]
            if None not in sources:
                return [self._assemble(x) for x in sources if x is not None], inner
        raise Unfusable(_MIXES)

    def apply(self, function: Callable[..., Slice], *args: Any) -> Tensor:
        """Broadcast `args` against each other, and apply `function` to their rows. Numbers are passed as they are."""
        tensors = torch.broadcast_tensors(*(self.ids(x) for x in args if isinstance(x, (Tensor, Constant))))
        rows, inner = self.rows(*tensors)
        remaining = iter(rows)
        result = function(*(next(remaining) if isinstance(x, (Tensor, Constant)) else x for x in args))
        return self.of(result, tensors[0].shape, inner)

    def along(self, function: Callable[[Slice, int], Slice], x: Tensor, dims: Sequence[int]) -> Tensor:
        """Apply `function(row, size)`, where each group of `size` adjacent columns spans `dims`.

        It returns either as many columns, or one for each group, and then those dimensions have size 1 in the result.
        """
        dims = sorted(dim % x.dim() for dim in dims)
        ends = list(range(x.dim() - len(dims), x.dim()))
        moved, size = x.movedim(dims, ends), math.prod(x.shape[dim] for dim in dims)
        [row], inner = self.rows(moved)
        if inner % size:
            raise Unfusable(_MIXES)
        result = function(row, size)
        shape = moved.shape if result.width == row.width else (*moved.shape[: ends[0]], *[1] * len(dims))
        return self.of(result, shape, inner * result.width // row.width).movedim(ends, dims)

    def _find_inner(self, tensors: Sequence[Tensor]) -> int:
        """Find the distance between the same column of the first two samples."""
        is_row = torch.tensor([isinstance(block.source, Slice) for block in self._blocks])
        for ids in (x.flatten() for x in tensors):
            blocks = torch.searchsorted(torch.tensor(self._firsts), ids.contiguous(), right=True) - 1
            for position in is_row[blocks].nonzero()[:1, 0].tolist():
                source: Any = self._blocks[int(blocks[position])].source
                for inner in (ids[position:] == ids[position] + source.width).nonzero()[:1, 0].tolist():
                    if len(ids) % (inner * self.batch) == 0:
                        return int(inner)
        raise Unfusable(_MIXES)

    def _sources(self, table: Tensor) -> list[tuple[_Block, int, int]] | None:
        """For each column of `table` [B,W]: its block, its place in that, and the distance between the samples' ids.

        Return None unless each sample has its own elements, or all of them have the same.
        """
        strides = table[1] - table[0] if self.batch > 1 else torch.zeros_like(table[0])
        if not table.equal(table[0] + torch.arange(self.batch).unsqueeze(1) * strides):
            return None
        sources = []
        for first, stride in zip(table[0].tolist(), strides.tolist(), strict=True):
            if first < 0:
                raise Unfusable("it uses integer indices or saved statistics that an operator returns")
            block = self._blocks[bisect_right(self._firsts, first) - 1]
            source, place = block.source, first - block.first
            if isinstance(source, Slice):
                is_regular = place < source.width and (stride == source.width or self.batch == 1)
            else:
                count = math.prod(source.shape) if isinstance(source, Constant) else 0
                is_regular = stride == 0 or (place < stride and stride * self.batch == count)
            if not is_regular:
                return None
            sources.append((block, place, stride))
        return sources

    def _row_of(self, block: _Block, stride: int) -> Slice:
        source = block.source
        if isinstance(source, Slice):
            return source
        if not isinstance(source, Constant):
            return self.graph.constant(source, 1)
        if stride:
            return self.graph.add("input", stride, (), self.operand("sample", source.slot))
        return self.graph.add("vector", math.prod(source.shape), (), self.operand("vector", source.slot))

    def _assemble(self, sources: list[tuple[_Block, int, int]]) -> Slice:
        """Build the row that has these columns, with as few instructions as a simple search finds."""
        groups = [
            (self._row_of(block, stride), [place for _, place, _ in members])
            for (block, stride), members in groupby(sources, lambda source: (source[0], source[2]))
        ]
        if len(groups) <= max(16, len(sources) // 8):
            return self.graph.join([self._select(row, columns) for row, columns in groups])
        rows = list(dict.fromkeys(row for row, _ in groups))  # The rows are interleaved, as by `stack`.
        starts = {row: sum(x.width for x in rows[:index]) for index, row in enumerate(rows)}
        return self._select(self.graph.join(rows), [starts[row] + x for row, columns in groups for x in columns])

    def _select(self, row: Slice, columns: list[int]) -> Slice:
        graph, first = self.graph, columns[0]
        times = next((index for index, column in enumerate(columns) if column != first), len(columns))
        if columns == [first + index // times for index in range(len(columns))] and len(columns) % times == 0:
            return graph.repeat(graph.cut(row, first, len(columns) // times), times)
        runs = [[x for _, x in run] for _, run in groupby(enumerate(columns), lambda pair: pair[1] - pair[0])]
        if len(runs) <= max(2, len(columns) // 8):
            return graph.join([graph.cut(row, run[0], len(run)) for run in runs])
        return graph.add("gather", len(columns), [row], tuple(columns))
