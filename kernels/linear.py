"""A linear layer over the kept steps of a batch, and its input's gradient.

    forward:   y = x @ W.T + bias, for each run with that run's weights
    backward:  dx = the sum over the runs of dy @ W, and zeros in the padding

A program takes a tile of steps and a tile of output columns. Padding is never read, and a tile that is all padding
costs no product. Weights are rounded to the dtype of x as they are loaded.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fastmc._kernels.sequences import (
    Directions,
    Rows,
    Sequences,
    any_wanted,
    at_run_time,
    column_tile,
    flat_rows,
    for_run,
    load,
    load_bias,
    load_float,
    store,
    without_padding,
)
from fastmc._kernels.tiles import product, split_index, zeros


class Plan(NamedTuple):
    """What a product of steps with a weight is compiled for. In backward, its inputs are the layer's outputs."""

    inputs: int
    outputs: int
    input_stride: int  # of the weight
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
def load_weight(weight: tl.tensor, first_input: tl.tensor, outputs: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """[depth, columns]."""
    inputs = first_input + tl.arange(0, PLAN.depth)[:, None]
    offsets = inputs * PLAN.input_stride + outputs * PLAN.output_stride
    return tl.load(weight + offsets, (inputs < PLAN.inputs) & (outputs < PLAN.outputs), other=0.0)


@triton.jit
def _add_tile(
    x: Sequences,
    rows: Rows,
    weight: tl.tensor,
    first_input: tl.tensor,
    outputs: tl.tensor,
    total: tl.tensor,
    PLAN: tl.constexpr,
) -> tl.tensor:
    tile = load(x, rows, column_tile(first_input, PLAN.depth), PLAN.inputs)
    return product(tile, load_weight(weight, first_input, outputs, PLAN).to(tile.dtype), total, PLAN)


@triton.jit
def add_product(
    x: Sequences, rows: Rows, weight: tl.tensor, outputs: tl.tensor, total: tl.tensor, PLAN: tl.constexpr
) -> tl.tensor:
    for first in range(0, at_run_time(PLAN.inputs), PLAN.depth):
        total = _add_tile(x, rows, weight, first, outputs, total, PLAN)
    return total


@triton.jit
def project_tile(layer: Projection, result: Sequences, rows: Rows, first: tl.tensor, PLAN: tl.constexpr) -> None:
    outputs = column_tile(first, PLAN.columns)
    total = zeros(PLAN.rows, PLAN.columns)
    total = add_product(layer.input, rows, for_run(layer.weight, rows.run), outputs, total, PLAN)
    store(result, rows, outputs, PLAN.outputs, total + load_bias(layer.bias, rows.run, 0, outputs, PLAN.outputs))


@triton.jit(do_not_specialize=["runs", "batch", "length"])
def project(
    layer: Projection, result: Sequences, mask: tl.tensor, runs: int, batch: int, length: int, PLAN: tl.constexpr
) -> None:
    """Leaves the padding of `result` unwritten."""
    rest, output_tile = split_index(tl.program_id(0), tl.cdiv(PLAN.outputs, PLAN.columns))
    tile, run = split_index(rest, runs)
    rows = without_padding(flat_rows(run, tile, batch, length, PLAN.rows), mask, length)
    if any_wanted(rows):
        project_tile(layer, result, rows, output_tile * PLAN.columns, PLAN)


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
    PLAN: tl.constexpr,
) -> None:
    """`other_paths` is added: it is the gradient that reaches the input by other ways than this layer."""
    tile, output_tile = split_index(tl.program_id(0), tl.cdiv(PLAN.outputs, PLAN.columns))
    rows = flat_rows(0, tile, batch, length, PLAN.rows)
    kept, outputs = without_padding(rows, mask, length), column_tile(output_tile * PLAN.columns, PLAN.columns)
    total = zeros(PLAN.rows, PLAN.columns)
    if any_wanted(kept):
        for visit in range(0, runs * tl.cdiv(PLAN.inputs, PLAN.depth)):
            run, input_tile = split_index(visit, tl.cdiv(PLAN.inputs, PLAN.depth))
            of_run, first = Rows(run, kept.sample, kept.step, kept.wanted), input_tile * PLAN.depth
            total = _add_tile(output_grad, of_run, for_run(weight, run), first, outputs, total, PLAN)
    total += load_float(other_paths, kept, outputs, PLAN.outputs)
    store(result, rows, outputs, PLAN.outputs, tl.where(kept.wanted, total, 0.0))
