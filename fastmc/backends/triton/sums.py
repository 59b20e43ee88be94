"""Launches of `kernels/sums.py`, which does the work of several of torch's sums and copies at once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastmc._kernels.sums import Layout, Plan, Sum, sum_parts
from fastmc._kernels.tiles import STRIDE_SCALE
from fastmc.backends.triton.launch import Config, cdiv, launch, tile_for

# A target, which is None if it is not wanted, and its parts, which have one more dimension in front.
Parts = tuple[Tensor | None, Tensor]

_TILE = 4096  # numbers that a program loads at once
_PROGRAMS_FOR_TARGET = 64


def _launch(sums: Sequence[Parts], copying: bool) -> None:
    jobs, layouts, programs = [], [], 0
    for target, source in sums:
        if target is None:
            continue
        if target.dim() == 1:
            target, source = target.unsqueeze(0), source.unsqueeze(1)
        assert target.shape == source.shape[1:], (target.shape, source.shape)
        # A small target has many parts, so its tiles are deep and narrow.
        elements = _TILE // 4 if copying else tile_for(target.numel() // _PROGRAMS_FOR_TARGET, _TILE)
        count = cdiv(target.numel(), elements)
        jobs.append(Sum(source, target, len(source) * STRIDE_SCALE.value))
        layouts.append(
            Layout(
                first_program=programs,
                programs=count,
                rows=target.shape[0],
                columns=target.shape[1],
                part_stride=source.stride(0),
                row_stride=source.stride(1),
                column_stride=source.stride(2),
                target_row_stride=target.stride(0),
                target_column_stride=target.stride(1),
                parts=1 if copying else _TILE // elements,
                elements=elements,
            )
        )
        programs += count
    if jobs:
        launch(sum_parts, programs, jobs[0].target.device, Config(Plan(tuple(layouts)), warps=8), tuple(jobs))


def add_up(sums: Sequence[Parts]) -> None:
    """Fill each target, a vector or a matrix, with the sum of its parts. Strides are compiled in."""
    _launch(sums, copying=False)


def transposed(matrices: Sequence[Tensor], dtype: torch.dtype, blocks: int = 1) -> list[Tensor]:
    """Dense copies in `dtype`, in which each of the `blocks` blocks of rows is transposed."""
    sources = [x.unflatten(0, (blocks, -1)).mT for x in matrices]
    copies = [x.new_empty(x.shape, dtype=dtype) for x in sources]
    pairs = zip(copies, sources, strict=True)
    _launch([(copy[i], x[i : i + 1]) for copy, x in pairs for i in range(blocks)], copying=True)
    return [x.flatten(0, 1) for x in copies]
