"""The arguments, loads and stores of the time loops that `fastmc.backends.triton.generated` writes for traced cells.

A tile there is [1,SIZE]: the WIDTH columns of one sample's value from column START on, padded to a power of two. The
padding may hold anything, so whatever combines columns must mask it.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastmc._kernels.scan_steps import Gating, Samples
from fastmc._kernels.sequences import Rows, Sequences, column_tile, row_starts
from fastmc._kernels.tiles import zeros


class Meta(NamedTuple):
    """The tile with which `clear_padding` writes zeros."""

    rows: int
    columns: int


class Tensors(NamedTuple):
    """The arguments beside a `ScanArgs`, which has the mask, the reset flags, and the records as its activations."""

    operands: Any  # a `Sequences` for each input, and a pointer for each vector and each weight [inputs, outputs]
    first: Sequences | None  # [B,1,W]: the initial state, or in backward the gradient of the last one
    last: Sequences | None  # the last state, or the gradient of the initial one
    outputs: Sequences | None  # [B,T,H]; in backward their gradient
    targets: Any  # the `Sequences` that backward writes
    scratch: Sequences | None  # float32 [B,1,*], for the left operands of streamed products


@triton.jit
def read(x: Sequences, rows: Rows, START: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """Load a tile in the dtype of `x`, or return zeros if `x` is None."""
    if x is None:
        tile = zeros(1, SIZE)
    else:
        columns = column_tile(0, SIZE)
        tile = tl.load(row_starts(x, rows, 1) + START + columns, rows.valid & (columns < WIDTH), other=0.0)
    return tile


@triton.jit
def write(
    x: Sequences, rows: Rows, START: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, tile: tl.tensor
) -> None:
    """Store a tile, unless `x` is None."""
    if x is not None:
        columns = column_tile(0, SIZE)
        tl.store(row_starts(x, rows, 1) + START + columns, tile, rows.valid & (columns < WIDTH))


@triton.jit
def read_vector(vector: tl.tensor, START: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    columns = column_tile(0, SIZE)
    return tl.load(vector + START + columns, columns < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def restart_of(gating: Gating, kept: tl.tensor, pending: tl.tensor, sample: Samples) -> tuple[tl.tensor, tl.tensor]:
    """Return whether this step starts from zeros, and the next `pending`, which is the last kept step's reset flag.

    In reverse, a reset takes effect after its step.
    """
    is_marked = gating.restart != 0
    return tl.where(sample.reverse, pending, is_marked), tl.where(kept, is_marked, pending)
