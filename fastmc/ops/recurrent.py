"""The internal op for one GRU or LSTM layer, in one direction or both. `recurrent_stack.py` stacks the layers."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fastmc.backends.calls import Cell, Recurrent
from fastmc.runtime.arguments import Arguments
from fastmc.runtime.op import FusedOp


class Weights(NamedTuple):
    """A recurrent cell's parameters, named as in `torch.nn.GRUCell`."""

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None = None
    bias_hh: Tensor | None = None


def _shapes(call: Recurrent) -> list[tuple[int, ...]]:
    batch, size = call.packed_batch or call.input.shape[0], call.weight_hh.shape[1]
    directions = 2 if call.bidirectional else 1
    states, last = (*call.input.shape[:-1], directions * size), (directions, batch, size)
    return [states, last, last] if call.cell == "lstm" else [states, last]


def _flops(call: Recurrent) -> int:
    batch, steps, _ = call.input.shape
    return (4 if call.bidirectional else 2) * batch * steps * (call.weight_ih.numel() + call.weight_hh.numel())


def _build(
    input: Tensor,
    mask: Tensor | None,
    h0: Tensor | None,
    c0: Tensor | None,
    reset: Tensor | None,
    batch_sizes: Tensor | None,
    packed_batch: int,
    cell: Cell,
    bidirectional: bool,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None,
    bias_hh: Tensor | None,
    reverse_weight_ih: Tensor | None,
    reverse_weight_hh: Tensor | None,
    reverse_bias_ih: Tensor | None,
    reverse_bias_hh: Tensor | None,
) -> tuple[Recurrent, Arguments]:
    check = Arguments(cell.upper(), "input", input)
    input = check.rows("input", input) if packed_batch else check.sequence("input", input, "[B,T,I]")
    batch, steps, width, size = packed_batch or input.shape[0], input.shape[-2], input.shape[-1], weight_hh.shape[-1]
    rows = (4 if cell == "lstm" else 3) * size
    # Each of these is an expected shape, and the explanation for an error message.
    state = (2 if bidirectional else 1, batch, size), "one state for each direction and sample"
    input_weight = (rows, width), "a column for each input feature"
    state_weight = (rows, size), "a block of rows for each gate"
    bias = (rows,), "an entry for each row of weight_hh"
    call = Recurrent(
        input=input,
        mask=check.padding("mask", mask, batch, steps),
        h0=check.optional("h0", h0, *state),
        c0=check.optional("c0", c0, *state),
        weight_ih=check.required("weight_ih", weight_ih, *input_weight),
        weight_hh=check.required("weight_hh", weight_hh, *state_weight),
        bias_ih=check.optional("bias_ih", bias_ih, *bias),
        bias_hh=check.optional("bias_hh", bias_hh, *bias),
        reverse_weight_ih=check.optional("reverse_weight_ih", reverse_weight_ih, *input_weight),
        reverse_weight_hh=check.optional("reverse_weight_hh", reverse_weight_hh, *state_weight),
        reverse_bias_ih=check.optional("reverse_bias_ih", reverse_bias_ih, *bias),
        reverse_bias_hh=check.optional("reverse_bias_hh", reverse_bias_hh, *bias),
        reset=check.flags("reset", reset, batch, steps),
        batch_sizes=batch_sizes,
        cell=cell,
        bidirectional=bidirectional,
        packed_batch=packed_batch,
    )
    return call, check


_OP = FusedOp("recurrent", Recurrent, _build, shapes=_shapes, flops=_flops, follow_layout=True)


def recurrent(
    cell: str,
    input: Tensor,
    directions: Sequence[Weights],
    mask: Tensor | None = None,
    h0: Tensor | None = None,
    c0: Tensor | None = None,
    *,
    reset: Tensor | None = None,
    packing: tuple[Tensor, int] | None = None,
) -> Sequence[Tensor]:
    """Run one layer, with N directions.

    Args:
        cell: "gru" or "lstm".
        input: The sequences [B,T,I], or their packed rows [R,I].
        directions: The forward direction's weights, and then the reverse direction's if there is one.
        mask: A padding mask, as flags [B,T] or lengths [B].
        h0: The initial state [N,B,H].
        c0: An LSTM's initial cell state [N,B,H].
        reset: Flags [B,T] for the steps at which a new sequence starts.
        packing: For packed rows, the PackedSequence's `batch_sizes` and its number of samples.

    Returns:
        The states [B,T,NH], the last h [N,B,H], and for an LSTM the last c. The states are zero in the padding. They
        are packed if the input is, and time-major in memory if the input is.
    """
    bidirectional = len(directions) == 2
    reverse = directions[1] if bidirectional else (None, None, None, None)
    return _OP(input, mask, h0, c0, reset, *(packing or (None, 0)), cell, bidirectional, *directions[0], *reverse)
