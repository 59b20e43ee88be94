"""A GRU or LSTM on torch's own kernels: cuDNN on a GPU, and oneDNN or plain products on a CPU.

A state is a list of h, and for an LSTM c, each [layers * directions, B, *].
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmc import reference
from fastmc.backends.calls import Recurrent, RecurrentStack
from fastmc.backends.stock.dtypes import in_one_dtype
from fastmc.reference.masks import kept


def _run(call: RecurrentStack, input: Tensor, sizes: Tensor | None, state: list[Tensor]) -> list[Tensor]:
    """The output and the final state. With `sizes`, the input is packed rows."""
    kernel: Any = torch.lstm if call.cell == "lstm" else torch.gru
    options = call.bias, call.layers, call.dropout, call.training, call.bidirectional
    initial = state if call.cell == "lstm" else state[0]
    if sizes is None:
        return list(kernel(input, initial, call.weights, *options, call.batch_first))
    return list(kernel(input, sizes, initial, call.weights, *options))


def _initial_state(call: RecurrentStack, batch: int) -> list[Tensor]:
    given = [call.h0, call.c0][: 2 if call.cell == "lstm" else 1]
    count, sizes = (
        call.layers * (2 if call.bidirectional else 1),
        (call.proj_size or call.hidden_size, call.hidden_size),
    )
    return [
        call.input.new_zeros((count, batch, size)) if x is None else x.to(call.input.dtype).contiguous()
        for x, size in zip(given, sizes, strict=False)
    ]


def _in_order(state: Sequence[Tensor], order: Tensor | None) -> list[Tensor]:
    return list(state) if order is None else [x.index_select(1, order) for x in state]


class _KeptSteps(NamedTuple):
    """Where the kept steps of a padded batch go when they are packed."""

    rows: Tensor  # for each packed row, its index in the input's first two dimensions, flattened
    samples: Tensor  # those with any step, longest first
    batch_sizes: Tensor  # on the CPU, where torch wants them


def _kept_steps(call: RecurrentStack, batch: int, steps: int) -> _KeptSteps:
    """This is worked out on the CPU, so it waits for a GPU only if the mask is there."""
    mask = torch.zeros(batch, dtype=torch.int64, device="cpu") if call.mask is None else call.mask.cpu()
    if mask.dim() == 1 and not call.input.is_cpu:
        mask = mask.clamp(0, steps)  # as every GPU backend does
    keep = kept(mask, mask.new_empty((batch, steps, 0)), f"{call.cell.upper()}: mask")
    lengths, samples = keep.sum(1).sort(descending=True, stable=True)
    running = torch.arange(int(lengths[0]) if batch else 0, device="cpu").unsqueeze(1) < lengths  # [step, rank]
    position, rank = running.nonzero().unbind(1)
    sample = samples[rank]
    if mask.dim() == 2:  # a sample's nth kept step may lie anywhere
        position = keep.logical_not().argsort(dim=1, stable=True)[sample, position]
    rows = sample * steps + position if call.batch_first else position * batch + sample
    indices = torch.cat([rows, samples[lengths > 0]])
    if call.input.is_cuda:
        indices = indices.pin_memory()  # a copy from ordinary memory may wait for the stream
    indices = indices.to(call.input.device, non_blocking=call.input.is_cuda)
    return _KeptSteps(indices[: len(rows)], indices[len(rows) :], running.sum(1))


def _run_masked(call: RecurrentStack, batch: int, steps: int) -> list[Tensor]:
    """One gather packs the kept steps, and one scatter puts their states back."""
    packing, rows = _kept_steps(call, batch, steps), call.input.flatten(0, 1)
    running, initial = len(packing.samples), _initial_state(call, batch)
    if running == 0:
        # Torch takes no empty input. One step whose results are dropped gives every input a gradient of zeros.
        nothing = F.pad(rows[:0], (0, 0, 0, 1)), torch.ones(1, dtype=torch.int64, device="cpu")
        output, *final = _run(call, *nothing, [F.pad(x[:, :0], (0, 0, 0, 1)) for x in initial])
        output, final = output[:0], [x[:, :0] for x in final]
    else:
        zeros = call.h0 is None and call.c0 is None
        start = [x[:, :running].contiguous() for x in initial] if zeros else _in_order(initial, packing.samples)
        output, *final = _run(call, rows.index_select(0, packing.rows), packing.batch_sizes, start)
    states = output.new_zeros((len(rows), output.shape[1])).index_copy_(0, packing.rows, output)
    states = states.view(*call.input.shape[:2], output.shape[1])
    # A sample with no steps keeps its initial state.
    return [
        states,
        *(old.to(new.dtype).index_copy(1, packing.samples, new) for old, new in zip(initial, final, strict=True)),
    ]


def recurrent_stack(call: RecurrentStack) -> list[Tensor]:
    if call.packed:
        assert call.batch_sizes is not None
        initial = _in_order(_initial_state(call, int(call.batch_sizes[0])), call.sorted_indices)
        output, *final = _run(call, call.input, call.batch_sizes, initial)
        return [output, *_in_order(final, call.unsorted_indices)]
    batch, steps = call.input.shape[:2] if call.batch_first else reversed(call.input.shape[:2])
    if call.mask is None and steps > 0:
        return _run(call, call.input, None, _initial_state(call, batch))
    return _run_masked(call, batch, steps)


def recurrent(call: Recurrent) -> list[Tensor]:
    """One layer, as a stack of one."""
    call = in_one_dtype(call)
    if torch.compiler.is_compiling():  # packing depends on the mask's values, which a graph cannot
        return reference.recurrent(*call)
    directions = [(call.weight_ih, call.weight_hh, call.bias_ih, call.bias_hh)]
    if call.bidirectional:
        assert call.reverse_weight_ih is not None
        assert call.reverse_weight_hh is not None
        directions.append((call.reverse_weight_ih, call.reverse_weight_hh, call.reverse_bias_ih, call.reverse_bias_hh))
    gates, size = call.weight_hh.shape
    weights = [call.input.new_zeros(gates) if x is None else x for direction in directions for x in direction]
    stack = RecurrentStack(
        input=call.input,
        mask=call.mask,
        batch_sizes=None,
        sorted_indices=None,
        unsorted_indices=None,
        h0=call.h0,
        c0=call.c0,
        weights=tuple(weights),
        cell=call.cell,
        hidden_size=size,
        proj_size=0,
        layers=1,
        bidirectional=call.bidirectional,
        bias=True,
        dropout=0.0,
        training=torch.is_grad_enabled(),
        batch_first=True,
        packed=False,
    )
    return recurrent_stack(stack)
