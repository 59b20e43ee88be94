"""The op inside `nn.GRU` and `nn.LSTM`: all the layers of a module.

The backend is chosen for the whole stack, because cuDNN wants every layer's weights in one call. Our kernels and
the reference take the layers one at a time.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fastmc import private
from fastmc.backends import stock
from fastmc.backends.calls import Cell, RecurrentStack
from fastmc.ops.arguments import Arguments, autocast_dtype
from fastmc.ops.packing import Packing
from fastmc.ops.planning import PlannedOp, Runner
from fastmc.ops.recurrent import Weights, recurrent


def _build(
    input: Tensor,
    mask: Tensor | None,
    batch_sizes: Tensor | None,
    sorted_indices: Tensor | None,
    unsorted_indices: Tensor | None,
    h0: Tensor | None,
    c0: Tensor | None,
    weights: tuple[Tensor, ...],
    packed_batch: int | None,
    cell: Cell,
    input_size: int,
    hidden_size: int,
    proj_size: int,
    layers: int,
    bidirectional: bool,
    bias: bool,
    dropout: float,
    training: bool,
    batch_first: bool,
) -> tuple[RecurrentStack, Arguments]:
    """`packed_batch` is the number of samples in a PackedSequence, and None for a padded input."""
    check = Arguments(cell.upper(), "input", input)
    check_input(check, input, input_size, packed=packed_batch is not None)
    if packed_batch is None:
        batch, steps = (input.shape[0], input.shape[1]) if batch_first else (input.shape[1], input.shape[0])
        mask = check.padding("mask", mask, batch, steps, move=False)
    else:
        batch = packed_batch
    check_state(check, cell, h0, c0, (layers * (2 if bidirectional else 1), batch), hidden_size, proj_size)
    if weights[0].device != input.device:
        raise ValueError(f"{check.op}: input is on {input.device}, but the weights are on {weights[0].device}")
    check.mixed("weight_ih_l0", weights[0])
    call = RecurrentStack(
        input=input,
        mask=mask,
        batch_sizes=batch_sizes,
        sorted_indices=sorted_indices,
        unsorted_indices=unsorted_indices,
        h0=h0,
        c0=c0,
        weights=weights,
        cell=cell,
        hidden_size=hidden_size,
        proj_size=proj_size,
        layers=layers,
        bidirectional=bool(bidirectional),
        bias=bool(bias),
        dropout=float(dropout) if training else 0.0,
        training=bool(training),
        batch_first=bool(batch_first),
        packed=packed_batch is not None,
    )
    return call, check


def check_input(check: Arguments, input: Tensor, input_size: int, *, packed: bool, rank: int = 3) -> None:
    check.tensor("input", input)
    if input.dim() != (2 if packed else rank) or input.shape[-1] != input_size:
        raise ValueError(
            f"{check.op}: input has shape {tuple(input.shape)}, but must have {'2' if packed else '2 or 3'} "
            f"dimensions, the last of input_size {input_size}"
        )


def check_state(
    check: Arguments, cell: str, h0: Any, c0: Any, leading: tuple[int, ...], hidden_size: int, proj_size: int
) -> None:
    why = "one state for each layer, direction and sample"
    if h0 is not None or c0 is not None:
        check.required("hx[0]" if cell == "lstm" else "hx", h0, (*leading, proj_size or hidden_size), why)
        if cell == "lstm":
            check.required("hx[1]", c0, (*leading, hidden_size), why)


def _run_layers(call: RecurrentStack, input: Tensor, mask: Tensor | None) -> list[Tensor]:
    """Over `input` [B,T,I]."""
    directions, count = 2 if call.bidirectional else 1, 4 if call.bias else 2
    weights = [Weights(*call.weights[start : start + count]) for start in range(0, len(call.weights), count)]
    finals = []
    for layer in range(call.layers):
        if layer > 0 and call.dropout > 0:
            input = F.dropout(input, call.dropout)
        own = slice(layer * directions, (layer + 1) * directions)
        h0, c0 = (x if x is None or call.layers == 1 else x[own] for x in (call.h0, call.c0))
        input, *final = recurrent(call.cell, input, weights[own], mask, h0, c0)
        finals.append(final)
    return [input, *(finals[0] if call.layers == 1 else [torch.cat(parts) for parts in zip(*finals, strict=True)])]


def _run_in_layers(dtype: torch.dtype, call: RecurrentStack) -> list[Tensor]:
    if call.packed:
        sequence = PackedSequence(call.input, call.batch_sizes, call.sorted_indices, call.unsorted_indices)
        packing = Packing(call.cell.upper(), sequence)
        output, *final = _run_layers(call, packing.pad(call.input), packing.lengths)
        output = packing.pack(output).data
    elif call.batch_first:
        output, *final = _run_layers(call, call.input, call.mask)
    else:
        output, *final = _run_layers(call, call.input.transpose(0, 1), call.mask)
        # Torch's time-major output is dense, so callers `view` it, and it is no view, so they `detach_` it.
        eager = not torch.compiler.is_compiling() and not private.is_intercepted()
        output = (output.transpose_(0, 1) if eager else output.transpose(0, 1)).contiguous()
    return [output, *final] if output.dtype == dtype else [y.to(dtype) for y in (output, *final)]


def _run_stock(call: RecurrentStack) -> list[Tensor]:
    if autocast_dtype(call.input) is None and call.weights[0].dtype != call.input.dtype:
        call = call._replace(weights=tuple(x.to(call.input.dtype) for x in call.weights))
    return stock.recurrent_stack(call)


class _Stack(PlannedOp):
    def runner(self, call: RecurrentStack, backend: str, plain: bool) -> Runner:
        # Packing reads the mask's values, which a graph or a transform cannot. The layers then run on the reference.
        needs_values = call.mask is not None and call.input.is_cpu and torch.compiler.is_compiling()
        transformed = not plain and private.is_transformed([call.input, call.h0, call.c0, *call.weights])
        if backend == "torch" and (call.proj_size or not (needs_values or transformed)):
            return _run_stock
        return partial(_run_in_layers, _result_dtype(call))


def _result_dtype(call: RecurrentStack) -> torch.dtype:
    """As torch gives it under autocast: on a CPU it narrows the results of an unpacked LSTM and of nothing else."""
    region = None if call.input.dtype == torch.float64 else autocast_dtype(call.input)
    if region is None or (call.input.is_cpu and (call.cell == "gru" or call.packed)):
        return call.input.dtype
    return region


_OP = _Stack("recurrent", RecurrentStack, _build)


def recurrent_stack(
    module: torch.nn.RNNBase,
    weights: tuple[Tensor, ...],
    input: Tensor | PackedSequence,
    mask: Tensor | None,
    h0: Tensor | None,
    c0: Tensor | None,
) -> Sequence[Tensor]:
    """The last layer's states, laid out as `input` or as its packed rows; then `h_n`, and for an LSTM `c_n`.

    `module` gives the sizes and options, and `weights` are its parameters in torch's order.
    """
    packing: tuple[Tensor | None, ...] = (None, None, None)
    packed_batch = None
    if isinstance(input, PackedSequence):
        packing, packed_batch = (
            (input.batch_sizes, input.sorted_indices, input.unsorted_indices),
            int(input.batch_sizes[0]),
        )
        input = input.data
    cell = "lstm" if module.mode == "LSTM" else "gru"
    sizes = module.input_size, module.hidden_size, module.proj_size, module.num_layers
    options = module.bidirectional, module.bias, module.dropout, module.training, module.batch_first
    return _OP(input, mask, *packing, h0, c0, weights, packed_batch, cell, *sizes, *options)
