"""The internal op behind `nn.GRU` and `nn.LSTM`, which runs all the layers of a module.

The backend is chosen for the whole stack, because cuDNN takes every layer's weights in one call. The CPU kernels also
take a whole stack, through `whole_stack.py`. With any other backend, and under tracing, autocast or dropout, the layers
go one at a time to the `recurrent` op.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fastmc import backends, private
from fastmc.backends import stock
from fastmc.backends.calls import Cell, RecurrentStack
from fastmc.ops.recurrent import Weights, recurrent
from fastmc.ops.whole_stack import WholeStack
from fastmc.runtime.arguments import Arguments, autocast_dtype
from fastmc.runtime.planning import PlannedOp, Runner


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
    """Check an initial state, if one is given. `leading` is its expected shape without the width."""
    why = "one state for each layer, direction and sample"
    if h0 is not None or c0 is not None:
        check.required("hx[0]" if cell == "lstm" else "hx", h0, (*leading, proj_size or hidden_size), why)
        if cell == "lstm":
            check.required("hx[1]", c0, (*leading, hidden_size), why)


def _check_weights(check: Arguments, call: RecurrentStack) -> None:
    rows, state = (4 if call.cell == "lstm" else 3) * call.hidden_size, call.proj_size or call.hidden_size
    suffixes, weights = ("", "_reverse") if call.bidirectional else ("",), iter(call.weights)
    for layer in range(call.layers):
        shapes: dict[str, tuple[int, ...]] = {
            "weight_ih": (rows, len(suffixes) * state if layer else call.input.shape[-1]),
            "weight_hh": (rows, state),
            **({"bias_ih": (rows,), "bias_hh": (rows,)} if call.bias else {}),
            **({"weight_hr": (state, call.hidden_size)} if call.proj_size else {}),
        }
        for suffix in suffixes:
            for kind, shape in shapes.items():
                check.required(f"{kind}_l{layer}{suffix}", next(weights), shape, "the module's own sizes")


def _build(
    input: Tensor,
    mask: Tensor | None,
    reset: Tensor | None,
    batch_sizes: Tensor | None,
    h0: Tensor | None,
    c0: Tensor | None,
    weights: tuple[Tensor, ...],
    packed_batch: int,
    mode: str,
    input_size: int,
    hidden_size: int,
    proj_size: int,
    layers: int,
    bidirectional: bool,
    bias: bool,
    dropout: float,
    training: bool,
    batch_first: bool,
    time_major: bool,
) -> tuple[RecurrentStack, Arguments]:
    """Check the arguments and build the call. `packed_batch` is a PackedSequence's batch size, or 0 if padded."""
    check, batch = Arguments(mode, "input", input), packed_batch
    cell: Cell = "lstm" if mode == "LSTM" else "gru"
    check_input(check, input, input_size, packed=batch_sizes is not None)
    if batch_sizes is None:
        batch, steps = (input.shape[0], input.shape[1]) if batch_first else (input.shape[1], input.shape[0])
        mask, reset = check.padding("mask", mask, batch, steps, move=False), check.flags("reset", reset, batch, steps)
    check_state(check, cell, h0, c0, (layers * (2 if bidirectional else 1), batch), hidden_size, proj_size)
    call = RecurrentStack(
        input=input,
        mask=mask,
        reset=reset,
        batch_sizes=batch_sizes,
        h0=h0,
        c0=c0,
        weights=weights,
        cell=cell,
        batch=batch,
        hidden_size=hidden_size,
        proj_size=proj_size,
        layers=layers,
        bidirectional=bool(bidirectional),
        bias=bool(bias),
        dropout=float(dropout) if training and layers > 1 else 0.0,
        training=bool(training),
        batch_first=bool(batch_first),
        packed=batch_sizes is not None,
        time_major=time_major or not batch_first,
    )
    _check_weights(check, call)
    return call, check


def _run_layer_by_layer(dtype: torch.dtype, call: RecurrentStack) -> list[Tensor]:
    """Run the stack with one `recurrent` call for each layer, and return its results in `dtype`."""
    directions, per_cell = 2 if call.bidirectional else 1, 4 if call.bias else 2
    weights = [Weights(*call.weights[start : start + per_cell]) for start in range(0, len(call.weights), per_cell)]
    time_major = not call.packed and not call.batch_first
    output, finals = call.input.transpose(0, 1) if time_major else call.input, []
    packing = (call.batch_sizes, call.batch) if call.batch_sizes is not None else None
    for layer in range(call.layers):
        if layer > 0 and call.dropout > 0:
            output = F.dropout(output, call.dropout)
        cells = slice(layer * directions, (layer + 1) * directions)
        h0, c0 = (x if x is None or call.layers == 1 else x[cells] for x in (call.h0, call.c0))
        output, *final = recurrent(
            call.cell, output, weights[cells], call.mask, h0, c0, reset=call.reset, packing=packing
        )
        finals.append(final)
    final = finals[0] if call.layers == 1 else [torch.cat(parts) for parts in zip(*finals, strict=True)]
    if time_major:
        # Callers use `view` and `detach_` on torch's time-major output, so ours must be contiguous and must not be a
        # view. That is why the transpose is done in place where possible.
        eager = not torch.compiler.is_compiling() and not private.is_intercepted()
        output = (output.transpose_(0, 1) if eager else output.transpose(0, 1)).contiguous()
    elif call.time_major and not call.packed:
        output = output.transpose(0, 1).contiguous().transpose(0, 1)
    return [output, *final] if output.dtype == dtype else [y.to(dtype) for y in (output, *final)]


def _run_stock(call: RecurrentStack) -> list[Tensor]:
    if autocast_dtype(call.input) is None and call.weights[0].dtype != call.input.dtype:
        call = call._replace(weights=tuple(x.to(call.input.dtype) for x in call.weights))
    return stock.recurrent_stack(call)


def _result_dtype(call: RecurrentStack, backend: str) -> torch.dtype:
    """Return the dtype that torch's own module would give.

    On a GPU, autocast casts the results of every call. On a CPU, it casts those of an LSTM that runs on oneDNN. Torch's
    other code casts only the products, so its results have the dtype of the state that it adds them to.
    """
    autocast = None if call.input.dtype == torch.float64 else autocast_dtype(call.input)
    if autocast is None:
        return call.input.dtype
    on_gpu = not call.input.is_cpu or backend == "triton"  # Triton's interpreter follows the rule for a GPU
    if on_gpu or (call.cell == "lstm" and not call.packed and call.input.dtype != torch.float16):
        return autocast
    state = call.c0 if call.cell == "lstm" else call.h0
    return call.input.dtype if state is None else state.dtype


def _run_in_float32(call: RecurrentStack) -> list[Tensor]:
    """Run a call under autocast whose results are float32, so that a state carried between calls is never rounded."""
    with private.autocast_off(call.input.device):
        h0, c0 = (None if x is None else x.float() for x in (call.h0, call.c0))
        call = call._replace(input=call.input.float(), h0=h0, c0=c0, weights=tuple(x.float() for x in call.weights))
        return _run_layer_by_layer(torch.float32, call)


class _Stack(PlannedOp):
    def runner(self, call: RecurrentStack, backend: str, plain: bool) -> Runner:
        tensors = [x for x in (call.input, call.h0, call.c0, *call.weights) if x is not None]
        if backend == "torch":
            # Stock torch serves a mask or a reset by packing, which reads their values. A compiled graph or a
            # `torch.func` transform cannot do that, so such calls go layer by layer, to the reference.
            masked = call.mask is not None or call.reset is not None
            traced = masked and call.input.is_cpu and torch.compiler.is_compiling()
            if call.proj_size or not (traced or (not plain and private.is_transformed(tensors))):
                return _run_stock
        dtype = _result_dtype(call, backend)
        if dtype == torch.float32 and autocast_dtype(call.input):
            return _run_in_float32
        layer_by_layer = partial(_run_layer_by_layer, dtype)
        if backend not in backends.TAKE_WHOLE_STACKS or not plain or call.dropout or autocast_dtype(call.input):
            return layer_by_layer
        stack = WholeStack(backend, call, layer_by_layer)
        return stack.train if torch.is_grad_enabled() and any(x.requires_grad for x in tensors) else stack.infer


_OP = _Stack("recurrent", RecurrentStack, _build)


def recurrent_stack(
    module: torch.nn.RNNBase,
    weights: tuple[Tensor, ...],
    input: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    mask: Tensor | None = None,
    reset: Tensor | None = None,
    packing: PackedSequence | None = None,
    time_major: bool = False,
) -> Sequence[Tensor]:
    """Run all of a module's layers. Return the last layer's states in the form of `input`, `h_n`, and an LSTM's `c_n`.

    `module` supplies the sizes and options, and `weights` holds its parameters in torch's order. With `packing`,
    `input` is that sequence's rows, and the samples of the initial and final states are sorted longest first. With
    `time_major`, the states are time-major in memory even with `batch_first`.
    """
    batch_sizes, packed_batch = (None, 0) if packing is None else (packing.batch_sizes, int(packing.batch_sizes[0]))
    return _OP(
        input,
        mask,
        reset,
        batch_sizes,
        h0,
        c0,
        weights,
        packed_batch,
        module.mode,
        module.input_size,
        module.hidden_size,
        module.proj_size,
        module.num_layers,
        module.bidirectional,
        module.bias,
        module.dropout,
        module.training,
        module.batch_first,
        time_major,
    )
