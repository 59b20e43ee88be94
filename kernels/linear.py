"""A linear layer over the kept steps of a batch, and its input's gradient.

    forward:   y = x @ W.T + bias, for each run with that run's weights
    backward:  dx = the sum over the runs of dy @ W, and zeros in the padding

A program takes a tile of steps and a tile of output columns. Padding is never read, and a tile that is all padding
skips its product. Weights are rounded to the dtype of x as they are loaded.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fastmc._kernels.sequences import (
    Directions,
    Rows,
    Sequences,
    any_valid,
    column_tile,
    flat_rows,
    for_run,
    load,
    load_bias,
    load_float,
    run_time_bound,
    store,
    without_padding,
)
from fastmc._kernels.tiles import matmul, split_index, zeros


class Meta(NamedTuple):
    """The compile-time parameters of a product with a weight. In backward, `inputs` counts the layer's outputs."""

    inputs: int
    outputs: int
    input_stride: int  # the weight's strides
    output_stride: int
    precision: str
    rows: int  # steps in a tile
    columns: int  # outputs in a tile
    depth: int  # inputs in a tile


class Projection(NamedTuple):
    input: Sequences
    weight: Directions
    bias: Directions


@triton.jit
def load_weight(weight: tl.tensor, first_input: tl.tensor, outputs: tl.tensor, META: tl.constexpr) -> tl.tensor:
    """Load a tile [depth, columns] of the weight."""
    inputs = first_input + tl.arange(0, META.depth)[:, None]
    offsets = inputs * META.input_stride + outputs * META.output_stride
    return tl.load(weight + offsets, (inputs < META.inputs) & (outputs < META.outputs), other=0.0)


@triton.jit
def _add_tile(
    x: Sequences,
    rows: Rows,
    weight: tl.tensor,
    first_input: tl.tensor,
    outputs: tl.tensor,
    total: tl.tensor,
    META: tl.constexpr,
) -> tl.tensor:
    tile = load(x, rows, column_tile(first_input, META.depth), META.inputs)
    return matmul(tile, load_weight(weight, first_input, outputs, META).to(tile.dtype), total, META)


@triton.jit
def add_product(
    x: Sequences, rows: Rows, weight: tl.tensor, outputs: tl.tensor, total: tl.tensor, META: tl.constexpr
) -> tl.tensor:
    """Add the columns `outputs` of the product of `x` with the weight to `total`."""
    for first in range(0, run_time_bound(META.inputs), META.depth):
        total = _add_tile(x, rows, weight, first, outputs, total, META)
    return total


@triton.jit
def project_tile(layer: Projection, result: Sequences, rows: Rows, first: tl.tensor, META: tl.constexpr) -> None:
    outputs = column_tile(first, META.columns)
    total = zeros(META.rows, META.columns)
    total = add_product(layer.input, rows, for_run(layer.weight, rows.run), outputs, total, META)
    store(result, rows, outputs, META.outputs, total + load_bias(layer.bias, rows.run, 0, outputs, META.outputs))


@triton.jit(do_not_specialize=["runs", "batch", "length"])
def project(
    layer: Projection, result: Sequences, mask: tl.tensor, runs: int, batch: int, length: int, META: tl.constexpr
) -> None:
    """The forward pass. It does not write the padded steps of `result`."""
    rest, output_tile = split_index(tl.program_id(0), tl.cdiv(META.outputs, META.columns))
    tile, run = split_index(rest, runs)
    rows = without_padding(flat_rows(run, tile, batch, length, META.rows), mask, length)
    if any_valid(rows):
        project_tile(layer, result, rows, output_tile * META.columns, META)


@triton.jit(do_not_specialize=["runs", "batch", "length"])
def input_gradient(
    output_grad: Sequences,
    weight: Directions,
    other_paths: Sequences,
    result: Sequences,
    mask: tl.tensor,
    runs: int,
    batch: int,
    length: int,
    META: tl.constexpr,
) -> None:
    """The backward pass. `other_paths`, if given, is the gradient from the input's other uses, and is added."""
    tile, output_tile = split_index(tl.program_id(0), tl.cdiv(META.outputs, META.columns))
    rows = flat_rows(0, tile, batch, length, META.rows)
    kept, outputs = without_padding(rows, mask, length), column_tile(output_tile * META.columns, META.columns)
    total = zeros(META.rows, META.columns)
    if any_valid(kept):
        for iteration in range(0, runs * tl.cdiv(META.inputs, META.depth)):
            run, input_tile = split_index(iteration, tl.cdiv(META.inputs, META.depth))
            run_rows, first = Rows(run, kept.sample, kept.step, kept.valid), input_tile * META.depth
            total = _add_tile(output_grad, run_rows, for_run(weight, run), first, outputs, total, META)
    total += load_float(other_paths, kept, outputs, META.outputs)
    store(result, rows, outputs, META.outputs, tl.where(kept.valid, total, 0.0))
