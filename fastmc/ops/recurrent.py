"""`recurrent`, the op inside `nn.GRU` and `nn.LSTM`: one layer, in one direction or both."""

from collections.abc import Sequence

from torch import Tensor

from fastmc.backends.calls import Recurrent
from fastmc.ops.arguments import Arguments
from fastmc.ops.fused import FusedOp

# weight_ih, weight_hh, bias_ih, bias_hh
Weights = tuple[Tensor, Tensor, Tensor | None, Tensor | None]


def _shapes(call: Recurrent) -> list[tuple[int, ...]]:
    (batch, steps, _), size = call.input.shape, call.weight_hh.shape[1]
    directions = 1 if call.reverse_weight_hh is None else 2
    return [(batch, steps, directions * size), *[(directions, batch, size)] * (2 if call.cell == "lstm" else 1)]


_OP = FusedOp("recurrent", Recurrent, _shapes, follow_layout=True)


def _check_weights(check: Arguments, weights: Weights, rows: int, width: int, size: int) -> Weights:
    return (
        check.required("weight_ih", weights[0], (rows, width), "a column for each input feature"),
        check.required("weight_hh", weights[1], (rows, size), "a block of rows for each gate"),
        check.optional("bias_ih", weights[2], (rows,), "an entry for each row of weight_hh"),
        check.optional("bias_hh", weights[3], (rows,), "an entry for each row of weight_hh"),
    )


def recurrent(
    cell: str,
    input: Tensor,
    directions: Sequence[Weights],
    mask: Tensor | None = None,
    h0: Tensor | None = None,
    c0: Tensor | None = None,
) -> Sequence[Tensor]:
    """For N directions: states [B,T,NH], zero in the padding; last h [N,B,H]; and an LSTM's last c.

    `cell` is "gru" or "lstm", and `input` is [B,T,I]. The states are time-major in memory if it is.
    """
    check = Arguments(cell.upper(), "input", input)
    input = check.sequence("input", input, "[B,T,I]")
    (batch, steps, width), size = input.shape, directions[0][1].shape[1]
    rows, state = (4 if cell == "lstm" else 3) * size, (len(directions), batch, size)
    onward = _check_weights(check, directions[0], rows, width, size)
    back = _check_weights(check, directions[1], rows, width, size) if len(directions) == 2 else (None, None, None, None)
    fields = (
        input,
        check.padding("mask", mask, batch, steps),
        check.optional("h0", h0, state, "one state for each direction and sample"),
        check.optional("c0", c0, state, "one state for each direction and sample"),
        *onward,
        *back,
        cell,
    )
    return _OP(Recurrent._make(fields), size)
