"""Packs a rounded weight into the strips that csrc/cpu/matmul/strips.h describes, and unpacks it again."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmc.weights.rounding import Rounded

_STRIP = 16  # rows of the weight in a strip, words in a line, and lines in a tile
_HEADER = 2 * _STRIP  # words: the rows' scales, and the sums of their integers


class Part(NamedTuple):
    """A rectangle of a weight, as FrozenPart in csrc/common/frozen_weight.h."""

    first_row: int
    rows: int
    first_column: int
    columns: int
    strips: Tensor  # int32, with a strip in each row
    column_scales: Tensor | None


def _line_order(dtype: torch.dtype) -> tuple[int, ...]:
    """The order in memory of the dimensions [strip, row, line, value within a word]."""
    return (0, 2, 3, 1) if dtype == torch.float16 else (0, 2, 1, 3)


def pack(
    bands: Iterable[Rounded], shape: tuple[int, ...], dtype: torch.dtype, first_row: int, first_column: int
) -> Part:
    """Pack a weight of `shape`, which comes in bands of a multiple of 16 rows."""
    (rows, columns), per_word, done = shape, 4 // dtype.itemsize, 0
    padding = -columns % (_STRIP * per_word)
    sizes = -(-rows // _STRIP), _HEADER + (columns + padding) // per_word * _STRIP
    strips = torch.zeros(sizes, dtype=torch.int32, device="cpu")
    for band in bands:
        values = F.pad(band.values, (0, padding, 0, -len(band.values) % _STRIP))
        own = strips[done : (done := done + len(values) // _STRIP)]
        lines = values.reshape(len(own), _STRIP, -1, per_word).permute(_line_order(dtype))
        own[:, _HEADER:].view(dtype).view(lines.shape).copy_(lines)
        if band.row_scales is not None:
            own[:, :_STRIP] = F.pad(band.row_scales, (0, -len(band.values) % _STRIP)).view(torch.int32).view(-1, _STRIP)
            own[:, _STRIP:_HEADER] = values.sum(1, dtype=torch.int32).view(-1, _STRIP)
    column_scales = None if band.column_scales is None else F.pad(band.column_scales, (0, -columns % _STRIP))
    return Part(first_row, rows, first_column, columns, strips, column_scales)


def unpack(part: Part, dtype: torch.dtype) -> Rounded:
    strips, order = part.strips, _line_order(dtype)
    sizes = len(strips), _STRIP, -1, 4 // dtype.itemsize
    lines = strips[:, _HEADER:].view(dtype).view([sizes[dim] for dim in order])
    values = lines.movedim((0, 1, 2, 3), order).reshape(len(strips) * _STRIP, -1)
    values = values[: part.rows, : part.columns].clone(memory_format=torch.contiguous_format)
    if part.column_scales is None:
        return Rounded(values)
    row_scales = strips[:, :_STRIP].flatten().view(torch.float32)
    return Rounded(values, row_scales[: part.rows].clone(), part.column_scales[: part.columns].clone())
