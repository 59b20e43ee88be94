"""Launches of `gated_gru`. The products that span all steps go to torch, before and after the loop."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastmc._kernels.gated_gru_cell import Backward, Forward, Plan, Steps
from fastmc._kernels.gated_gru_resident import resident_backward, resident_forward
from fastmc._kernels.gated_gru_streamed import streamed_backward, streamed_forward
from fastmc._kernels.tiles import View
from fastmc.backends.calls import GatedGRU
from fastmc.backends.triton import launch as card
from fastmc.backends.triton.launch import (
    ALL_REGISTERS,
    HOPPER_SHARED_MEMORY,
    Config,
    arithmetic,
    cdiv,
    dense,
    floats,
    input_view,
    launch,
    precision,
    tile_for,
    view,
)

NEEDS_OUTPUTS = False
_LARGEST_RESIDENT = 128


@functools.cache
def _config(size: int, kind: str, mode: str, shared_memory: int) -> tuple[Config, bool]:
    """The configuration, and whether the weights are resident."""
    cell = functools.partial(Plan, size, precision(kind), mode, 2 if mode == "agru" else 3)
    roomy = shared_memory >= 160 * 1024
    columns = tile_for(size, _LARGEST_RESIDENT)
    if size <= _LARGEST_RESIDENT:
        # For tensor cores the weights stay in shared memory, beside the tiles of the coming steps.
        if kind != "ieee" and columns <= {"half": 64, "tf32": 32}[kind] * (2 if roomy else 1):
            return Config(cell(16, columns, columns), columns // 16, 2, ALL_REGISTERS), True
        # Above 96 the weights take three quarters of the registers, and only Hopper's code fits in the rest.
        if kind != "half" and (size <= 96 or shared_memory >= HOPPER_SHARED_MEMORY):
            return Config(cell(1, columns, 16 if size <= 96 else 32), columns // 16, 2, ALL_REGISTERS), True
    if kind == "ieee":
        return Config(cell(4, columns, 16), 4, 3, ALL_REGISTERS), False
    return Config(cell(16, 64, 64 if kind == "half" else 32), 8, 4 if roomy else 3, ALL_REGISTERS), False


def _run(call: GatedGRU, steps: Steps, tensors: Forward | Backward) -> None:
    (batch, length, _), size, device = call.input.shape, call.weight_hh.shape[1], call.input.device
    config, resident = _config(size, arithmetic(call.input.dtype), call.mode, card.shared_memory(device))
    forward = isinstance(tensors, Forward)
    weight = call.weight_hh if resident else call.weight_hh.to(call.input.dtype)
    transposed = (config.plan.rows == 1 and not forward) if resident else forward
    args: list[Any] = [steps, tensors, dense(weight.unflatten(0, (-1, size)).mT if transposed else weight)]
    if resident:
        kernel = resident_forward if forward else resident_backward
    else:
        kernel = streamed_forward if forward else streamed_backward
        args.append(view(floats(weight, batch, 2, size)))
    launch(kernel, cdiv(batch, config.plan.rows), device, config, *args, batch, length)


def _optional(x: Tensor | None, size: int) -> View | None:
    return None if x is None else input_view(x, size)


def allocate_saved(call: GatedGRU) -> list[Tensor]:
    (batch, length, _), (rows, size) = call.input.shape, call.weight_hh.shape
    return [call.input.new_empty((batch, length, rows + 2 * size))]


def forward(call: GatedGRU, outputs: Sequence[Tensor], saved: Sequence[Tensor]) -> None:
    size = call.weight_hh.shape[1]
    projected = torch.nn.functional.linear(call.input, call.weight_ih.to(call.input.dtype))
    steps = Steps(dense(call.gate), dense(call.mask), view(saved[0]) if saved else None)
    results = view(outputs[0]), view(outputs[1]) if call.return_states else None
    biases = dense(call.bias_ih), dense(call.bias_hh)
    _run(call, steps, Forward(input_view(projected, size), *biases, _optional(call.h0, size), *results))


def _product_into(grad: Tensor, left: Tensor, right: Tensor) -> None:
    if grad.dtype == left.dtype and grad.is_contiguous():
        torch.mm(left, right, out=grad.flatten(0, -2))
    else:
        grad.copy_(torch.mm(left, right).view(grad.shape))


def _without_padding(input: Tensor, mask: Tensor | None) -> Tensor:
    """A padded step's zero gradient would not cancel a NaN there."""
    if mask is None:
        return input
    kept = mask if mask.dim() == 2 else torch.arange(input.shape[1], device=input.device) < mask.unsqueeze(1)
    return torch.where(kept.unsqueeze(2), input, 0)


def backward(call: GatedGRU, saved: Sequence[Tensor], output_grads: Sequence[Tensor | None], grads: GatedGRU) -> None:
    [record], (batch, length, _), (rows, size) = saved, call.input.shape, call.weight_hh.shape
    projected = record.new_empty((batch, length, rows + size))
    tensors = Backward(
        _optional(output_grads[0], size),
        _optional(output_grads[1], size) if call.return_states else None,
        view(projected),
        call.gate.new_empty((batch, length)) if grads.gate is None else grads.gate,
        None if grads.h0 is None else view(grads.h0),
    )
    _run(call, Steps(dense(call.gate), dense(call.mask), view(record)), tensors)

    projected, gates = projected.flatten(0, 1), rows - size
    if grads.input is not None:
        _product_into(grads.input, projected[:, :rows], call.weight_ih.to(record.dtype))
    if grads.weight_ih is not None:
        _product_into(grads.weight_ih, projected[:, :rows].T, _without_padding(call.input, call.mask).flatten(0, 1))
    if grads.weight_hh is not None:
        previous = record.flatten(0, 1)[:, -size:]
        _product_into(grads.weight_hh[:gates], projected[:, :gates].T, previous)
        _product_into(grads.weight_hh[gates:], projected[:, rows:].T, previous)
    if grads.bias_ih is not None or grads.bias_hh is not None:
        sums = projected.sum(0, dtype=torch.float32)
        if grads.bias_ih is not None:
            grads.bias_ih.copy_(sums[:rows])
        if grads.bias_hh is not None:
            grads.bias_hh.copy_(torch.cat([sums[:gates], sums[rows:]]))
