"""A kernel that does several independent reductions of partial results in one launch.

    target[row, column] = the sum over the parts of source[part, row, column]

Each sum is taken in float32, in a fixed order, and rounded once. With one part it is a copy, which can also transpose
and cast. Each reduction has a range of the grid, and a program takes one tile of its target's elements.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastmc._kernels.sequences import run_time_bound
from fastmc._kernels.tiles import STRIDE_SCALE, zeros


class Sum(NamedTuple):
    """The run-time arguments of one reduction."""

    source: Any
    target: Any
    parts: Any  # their number times STRIDE_SCALE, so that no count causes a recompilation


class Layout(NamedTuple):
    """The compile-time shape and strides of one reduction, and its range of programs."""

    first_program: int
    programs: int
    rows: int
    columns: int
    part_stride: int
    row_stride: int
    column_stride: int
    target_row_stride: int
    target_column_stride: int
    parts: int  # parts in a tile
    elements: int  # elements of the target in a tile


class Meta(NamedTuple):
    layouts: tuple[Layout, ...]


@triton.jit
def _sum_tile(job: Sum, INDEX: tl.constexpr, META: tl.constexpr) -> None:
    """Compute this program's tile of reduction INDEX, or do nothing if the program belongs to another one."""
    LAYOUT: tl.constexpr = META.layouts[INDEX]
    PARTS: tl.constexpr = LAYOUT.parts
    ELEMENTS: tl.constexpr = LAYOUT.elements
    # With constant bounds, many small reductions become a jump table, which the simulated card cannot follow.
    tile = tl.program_id(0) - run_time_bound(LAYOUT.first_program)
    if (tile >= 0) & (tile < LAYOUT.programs):
        elements = tile.to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)[None, :]
        rows, columns = elements // LAYOUT.columns, elements % LAYOUT.columns
        source = job.source + rows * LAYOUT.row_stride + columns * LAYOUT.column_stride
        count, total = job.parts // STRIDE_SCALE, zeros(PARTS, ELEMENTS)
        for first in range(0, count, PARTS):
            parts = first + tl.arange(0, PARTS)[:, None].to(tl.int64)
            valid = (parts < count) & (rows < LAYOUT.rows)
            total += tl.load(source + parts * LAYOUT.part_stride, valid, other=0.0).to(tl.float32)
        target = job.target + rows * LAYOUT.target_row_stride + columns * LAYOUT.target_column_stride
        tl.store(target, tl.sum(total, 0, keep_dims=True), rows < LAYOUT.rows)


@triton.jit
def sum_parts(jobs: tl.tuple, META: tl.constexpr) -> None:
    for index in tl.static_range(len(jobs)):
        _sum_tile(jobs[index], index, META)
