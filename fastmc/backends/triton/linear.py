"""Launches the linear layers around a time loop: the input's projection, and the gradients of inputs and weights."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastmc._kernels import linear
from fastmc._kernels import weight_gradient as weight_kernels
from fastmc._kernels.sequences import Directions
from fastmc.backends.triton.launch import ALL_REGISTERS, Config, arithmetic, cdiv, dense, launch, precision
from fastmc.backends.triton.scan_tiles import ProductTiles, product_tiles
from fastmc.backends.triton.sequences import directions, optional_sequences, padded_rows, sequences
from fastmc.backends.triton.sums import transposed

_WEIGHT_PROGRAMS = 528  # four for each multiprocessor of an H100; each has its own partial sums
_MIN_TILES_IN_PART = 4  # so that a small call's partial sums are small too


def dense_weights(weights: Sequence[Tensor]) -> list[Tensor]:
    """The weights themselves, or copies of those that are not contiguous and aligned."""
    return [x for x in map(dense, weights) if x is not None]


def weights_for_forward(weights: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """The weights [outputs, inputs], laid out for a forward product in `dtype`.

    Without tensor cores the threads of a warp read adjacent outputs, which must lie in different banks of shared
    memory. So those products get a copy that is transposed in memory.
    """
    if arithmetic(dtype) == "ieee":
        return [x.T for x in transposed(weights, dtype)]
    return dense_weights(weights)


def tile_fields(tiles: ProductTiles) -> dict[str, int]:
    return {"rows": tiles.rows, "columns": tiles.columns, "depth": tiles.depth}


def check_addressable(rows: int, columns: int) -> None:
    """Refuse a weight that is too large for the 32-bit offsets that the kernels use within it."""
    if rows * columns >= 2**31:
        raise ValueError(f"a weight has shape {(rows, columns)}, but the Triton kernels take under 2**31 elements")


def meta_for(weight: Tensor, tiles: ProductTiles, dtype: torch.dtype) -> linear.Meta:
    """The compile-time parameters of a product with `weight` [outputs, inputs]."""
    (outputs, inputs), (output_stride, input_stride) = weight.shape, weight.stride()
    check_addressable(outputs, inputs)
    return linear.Meta(inputs, outputs, input_stride, output_stride, precision(arithmetic(dtype)), **tile_fields(tiles))


def projection(
    input: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], use: str, widest_tile: int | None = None
) -> tuple[linear.Projection, Config]:
    """The kernel arguments that project `input` [B,T,I] in each direction. `weights` are from `weights_for_forward`."""
    outputs, inputs = weights[0].shape
    tiles = product_tiles(use, arithmetic(input.dtype), None, min(outputs, widest_tile or outputs), inputs, [inputs])
    pointers = Directions(weights[0], weights[1] if len(weights) == 2 else None)
    config = Config(meta_for(weights[0], tiles, input.dtype), tiles.warps, tiles.stages, ALL_REGISTERS)
    return linear.Projection(sequences(input), pointers, directions(biases)), config


def project(
    input: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], mask: Tensor | None, result: Tensor
) -> None:
    """Fill the kept steps of `result` [directions,B,T,outputs]."""
    layer, config = projection(input, weights, biases, "projection")
    runs, batch, length, outputs = result.shape
    programs = runs * cdiv(batch * length, config.meta.rows) * cdiv(outputs, config.meta.columns)
    launch(linear.project, programs, input.device, config, layer, sequences(result), mask, runs, batch, length)


def input_gradient(
    output_grad: Tensor,
    weights: Sequence[Tensor],
    mask: Tensor | None,
    result: Tensor,
    other_paths: Tensor | None = None,
) -> None:
    """Fill `result` [B,T,I] from `output_grad` [runs,B,T,outputs]. There is a weight for each run, or one for all."""
    (runs, batch, length, outputs), inputs = output_grad.shape, result.shape[2]
    pointers = directions(weights)
    tiles = product_tiles("input gradient", arithmetic(output_grad.dtype), None, inputs, outputs, [inputs, outputs])
    config = Config(meta_for(pointers.forward.T, tiles, output_grad.dtype), tiles.warps, tiles.stages, ALL_REGISTERS)
    tensors = sequences(output_grad), pointers, optional_sequences(other_paths), sequences(result), mask
    programs = cdiv(batch * length, tiles.rows) * cdiv(inputs, tiles.columns)
    launch(linear.input_gradient, programs, result.device, config, *tensors, runs, batch, length)


def count_parts(steps: int, tiles: ProductTiles, programs_in_part: int) -> int:
    """The number of parts that a weight's gradient splits its sum over `steps` into. It is 0 if there are no steps."""
    return min(cdiv(_WEIGHT_PROGRAMS, programs_in_part), cdiv(steps, _MIN_TILES_IN_PART * tiles.depth))


def weight_gradient(
    output_grad: Tensor, input: Tensor, mask: Tensor | None, *, bias: bool = True, skipped: range = range(0)
) -> Tensor:
    """Partial sums [parts,runs,outputs,I+1] of a layer's gradients. The last column, if `bias`, is the bias's.

    `output_grad` is [runs,B,T,*], and its columns are the layer's outputs, except those in `skipped`.
    `input` is [runs,B,T,I] or [B,T,I].
    """
    runs, batch, length, stored_columns = output_grad.shape
    outputs, inputs, kind = stored_columns - len(skipped), input.shape[-1], arithmetic(input.dtype)
    width = inputs + bias
    tiles = product_tiles("weight gradient", kind, outputs, width, None, [inputs, outputs, len(skipped)])
    programs_in_part = runs * cdiv(outputs, tiles.rows) * cdiv(width, tiles.columns)
    parts = count_parts(batch * length, tiles, programs_in_part)
    partial = padded_rows(input, parts, runs, outputs, width, dtype=torch.float32)
    shape = outputs, inputs, width, partial.shape[3]
    meta = weight_kernels.Meta(*shape, precision(kind), **tile_fields(tiles), gap_start=skipped.start, gap=len(skipped))
    config = Config(meta, tiles.warps, tiles.stages, ALL_REGISTERS)
    args = sequences(output_grad), sequences(input), mask, partial, parts, runs, batch, length
    launch(weight_kernels.weight_gradient, parts * programs_in_part, input.device, config, *args)
    return partial[..., :width]
