"""Sums of partial results, several in one launch.

    target[row, column] = the sum over the parts of source[part, row, column]

The sum is taken in float32, in a fixed order, and rounded once. With one part it is a copy, which can also transpose
and cast. A program takes a tile of one target's elements.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastmc._kernels.tiles import STRIDE_SCALE, zeros


class Sum(NamedTuple):
    source: Any
    target: Any
    parts: Any  # times STRIDE_SCALE, so that no count causes a compilation


class Layout(NamedTuple):
    """The shape of one sum, and the programs that take it."""

    first_program: int
    programs: int
    rows: int
    columns: int
    part_stride: int
    row_stride: int
    column_stride: int
    target_row_stride: int
    target_column_stride: int
    parts: int  # in a tile
    elements: int  # in a tile


class Plan(NamedTuple):
    layouts: tuple[Layout, ...]


@triton.jit
def _sum_tile(job: Sum, INDEX: tl.constexpr, PLAN: tl.constexpr) -> None:
    LAYOUT: tl.constexpr = PLAN.layouts[INDEX]
    PARTS: tl.constexpr = LAYOUT.parts
    ELEMENTS: tl.constexpr = LAYOUT.elements
    tile = tl.program_id(0) - LAYOUT.first_program
    if (tile >= 0) & (tile < LAYOUT.programs):
        elements = tile.to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)[None, :]
        rows, columns = elements // LAYOUT.columns, elements % LAYOUT.columns
        source = job.source + rows * LAYOUT.row_stride + columns * LAYOUT.column_stride
        count, total = job.parts // STRIDE_SCALE, zeros(PARTS, ELEMENTS)
        for first in range(0, count, PARTS):
            parts = first + tl.arange(0, PARTS)[:, None].to(tl.int64)
            wanted = (parts < count) & (rows < LAYOUT.rows)
            total += tl.load(source + parts * LAYOUT.part_stride, wanted, other=0.0).to(tl.float32)
        target = job.target + rows * LAYOUT.target_row_stride + columns * LAYOUT.target_column_stride
        tl.store(target, tl.sum(total, 0, keep_dims=True), rows < LAYOUT.rows)


@triton.jit
def sum_parts(jobs: tl.tuple, PLAN: tl.constexpr) -> None:
    for index in tl.static_range(len(jobs)):
        _sum_tile(jobs[index], index, PLAN)
