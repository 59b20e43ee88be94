"""The launcher of `kernels/sums.py`, which replaces several of torch's sums and copies by one launch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastmc._kernels.sums import Layout, Meta, Sum, sum_parts
from fastmc._kernels.tiles import STRIDE_SCALE
from fastmc.backends.triton.launch import Config, cdiv, launch, tile_for

_TILE = 4096  # elements that a program loads at once
_PROGRAMS_FOR_TARGET = 64


class Reduction(NamedTuple):
    """A sum of `parts` over their first dimension."""

    target: Tensor | None  # a vector or a matrix; None if the sum is not needed
    parts: Tensor  # [parts, *target.shape]


def _launch(reductions: Sequence[Reduction], copying: bool) -> None:
    jobs, layouts, programs = [], [], 0
    for target, source in reductions:
        if target is None:
            continue
        if target.dim() == 1:
            target, source = target.unsqueeze(0), source.unsqueeze(1)
        assert target.shape == source.shape[1:], (target.shape, source.shape)
        # A small target has many parts, so its tiles take many parts and few elements.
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
        launch(sum_parts, programs, jobs[0].target.device, Config(Meta(tuple(layouts)), warps=8), tuple(jobs))


def add_up(reductions: Sequence[Reduction]) -> None:
    """Fill each target with the sum of its parts. The tensors' strides become compile-time constants."""
    _launch(reductions, copying=False)


def transposed(matrices: Sequence[Tensor], dtype: torch.dtype, blocks: int = 1) -> list[Tensor]:
    """Contiguous copies in `dtype`, in which each of the `blocks` blocks of rows is transposed."""
    sources = [x.unflatten(0, (blocks, -1)).mT for x in matrices]
    copies = [x.new_empty(x.shape, dtype=dtype) for x in sources]
    pairs = zip(copies, sources, strict=True)
    _launch([Reduction(copy[i], x[i : i + 1]) for copy, x in pairs for i in range(blocks)], copying=True)
    return [x.flatten(0, 1) for x in copies]
