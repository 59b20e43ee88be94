"""The attention-gated GRU of Dynamic Memory Networks and DIEN."""

from collections.abc import Iterator, Sequence
from typing import Literal, get_args, overload

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from fastmc import cells, reference
from fastmc.backends import stock
from fastmc.backends.calls import GatedGRU, GatedMode
from fastmc.cells import CellWeights
from fastmc.exporting.gated_gru import gated_gru as exported
from fastmc.ops import cases
from fastmc.ops.packing import check_exporter_packs, longest_first
from fastmc.runtime.arguments import Arguments, check_choice
from fastmc.runtime.planning import Op
from fastmc.runtime.record import Case, OpRecord

MODES = get_args(GatedMode)


def _shapes(call: GatedGRU) -> list[tuple[int, ...]]:
    batch, size = call.packed_batch or call.input.shape[0], call.weight_hh.shape[1]
    return [(batch, size), (*call.gate.shape, size)] if call.return_states else [(batch, size)]


def _flops(call: GatedGRU) -> int:
    return 2 * call.gate.numel() * (call.weight_ih.numel() + call.weight_hh.numel())


def _without_update_gate(x: Tensor) -> Tensor:
    """Remove the update gate's block from a GRU cell's weight or bias."""
    reset, _, new = x.chunk(3)
    return torch.cat([reset, new])


def _build(
    input: Tensor,
    gate: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None,
    bias_hh: Tensor | None,
    mask: Tensor | None,
    h0: Tensor | None,
    mode: GatedMode,
    return_states: bool,
    batch_sizes: Tensor | None,
    packed_batch: int,
) -> tuple[GatedGRU, Arguments]:
    check = Arguments("gated_gru", "input", input)
    check_choice("gated_gru", "mode", mode, MODES)
    input = check.rows("input", input) if packed_batch else check.sequence("input", input, "[B,T,I]")
    weight_hh = check.mixed("weight_hh", weight_hh)
    batch, steps, width = packed_batch or input.shape[0], input.shape[-2], input.shape[-1]
    rows, size = weight_hh.shape if weight_hh.dim() == 2 else (0, 0)
    gates = cells.named(mode).gates  # A cell with no update gate also takes a GRU's weights, and drops that block.
    if size == 0 or rows not in (3 * size, gates * size):
        expected = " or ".join(f"[{count}H,H]" for count in dict.fromkeys([3, gates]))
        raise ValueError(f"gated_gru: weight_hh has shape {tuple(weight_hh.shape)}, but mode {mode!r} needs {expected}")
    weight_ih = check.required("weight_ih", weight_ih, (rows, width), "a row for each row of weight_hh")
    bias_ih = check.optional("bias_ih", bias_ih, (rows,), "an entry for each row of weight_hh")
    bias_hh = check.optional("bias_hh", bias_hh, (rows,), "an entry for each row of weight_hh")
    if rows != gates * size:
        weight_ih = check.convert("weight_ih", weight_ih, _without_update_gate)
        weight_hh = check.convert("weight_hh", weight_hh, _without_update_gate)
        bias_ih = None if bias_ih is None else check.convert("bias_ih", bias_ih, _without_update_gate)
        bias_hh = None if bias_hh is None else check.convert("bias_hh", bias_hh, _without_update_gate)
    call = GatedGRU(
        input=input,
        gate=check.required("gate", gate, tuple(input.shape[:-1]), "one gate for each step"),
        weight_ih=weight_ih,
        weight_hh=weight_hh,
        bias_ih=bias_ih,
        bias_hh=bias_hh,
        mask=check.padding("mask", mask, batch, steps),
        h0=check.optional("h0", h0, (batch, size), "one state for each sample"),
        batch_sizes=batch_sizes,
        mode=mode,
        return_states=bool(return_states),
        packed_batch=packed_batch,
    )
    return call, check


def _cases() -> Iterator[Case]:
    for mode in MODES:
        inputs = torch.randn(4, 9, 36), torch.rand(4, 9), *cases.cell(cells.named(mode).gates, 36, 36), cases.mask(9)
        yield Case(mode, _OP, (*inputs, None, mode, True, None, 0))


_OP = Op(
    OpRecord(
        "gated_gru",
        GatedGRU,
        _build,
        reference=reference.gated_gru,
        stock=stock.gated_gru,
        exported=exported,
        cases=_cases,
        shapes=_shapes,
        flops=_flops,
    )
)


@overload
def gated_gru(
    input: Tensor,
    gate: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    h0: Tensor | None = None,
    mode: str = "dmn",
    return_states: Literal[False] = False,
) -> Tensor: ...
@overload
def gated_gru(
    input: Tensor,
    gate: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    h0: Tensor | None = None,
    mode: str = "dmn",
    return_states: Literal[True],
) -> tuple[Tensor, Tensor]: ...
@overload
def gated_gru(
    input: Tensor,
    gate: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    h0: Tensor | None = None,
    mode: str = "dmn",
    return_states: bool,
) -> Tensor | tuple[Tensor, Tensor]: ...
def gated_gru(
    input: Tensor,
    gate: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    h0: Tensor | None = None,
    mode: str = "dmn",
    return_states: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Run a GRU in which an attention gate scales each step's update of the state.

    With the update gate `z` and the candidate state `n` of `torch.nn.GRUCell`, each kept step computes:

        h = h + gate * (1 - z) * (n - h)    # mode="dmn": Dynamic Memory Networks
        h = h + gate * (n - h)              # mode="agru": DMN+, and DIEN's AGRU
        h = h + gate * z * (n - h)          # mode="augru": DIEN's AUGRU

    A padded step leaves the state unchanged.

    Args:
        input: The sequences, `[B,T,I]`.
        gate: The attention gate of each step, `[B,T]`, usually between 0 and 1.
        weight_ih: The input weights, `[3H,I]`, in the blocks of `torch.nn.GRUCell`: reset, update and new. Mode
            `"agru"` has no update gate, so it also accepts all four parameters without that block, with `2H` rows.
        weight_hh: The recurrent weights, `[3H,H]`.
        bias_ih: The input bias, `[3H]`.
        bias_hh: The recurrent bias, `[3H]`.
        mask: Either a bool or integer `[B,T]` mask, where nonzero keeps a position, or integer lengths `[B]`.
        h0: The initial state, `[B,H]`. The default is zeros.
        mode: `"dmn"`, `"agru"` or `"augru"`.
        return_states: Whether to return the state after every step as well.

    Returns:
        The last state, `[B,H]`. With `return_states=True`, the pair `(states, last)`, where `states` is `[B,T,H]` and
        holds zeros at the padded steps.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape, device or value.

    Example:
        >>> import torch
        >>> import fastmc
        >>> cell = torch.nn.GRUCell(4, 6)
        >>> x, gate, lengths = torch.randn(2, 5, 4), torch.rand(2, 5), torch.tensor([5, 3])
        >>> states, last = fastmc.gated_gru(x, gate, *cell.parameters(), mask=lengths, return_states=True)
        >>> states.shape, last.shape
        (torch.Size([2, 5, 6]), torch.Size([2, 6]))
    """
    # The last two arguments say that the input is not packed. The outputs are the last state, and then the states.
    outputs = _OP(input, gate, weight_ih, weight_hh, bias_ih, bias_hh, mask, h0, mode, return_states, None, 0)
    return (outputs[1], outputs[0]) if return_states else outputs[0]


def packed_gated_gru(
    input: PackedSequence, gate: Tensor, weights: CellWeights, h0: Tensor | None, mode: str, return_states: bool
) -> Sequence[Tensor]:
    """Run `gated_gru` on packed input. Return the last state and, with `return_states`, the packed rows of the states.

    `gate` has one entry for each of the input's rows. In `h0` and the last state, the samples are sorted longest first.
    """
    packing = input.batch_sizes, int(input.batch_sizes[0])
    return _OP(input.data, gate, *weights, None, h0, mode, return_states, *packing)


def exported_packed_gated_gru(
    input: PackedSequence, gate: PackedSequence, weights: CellWeights, h0: Tensor | None, mode: str
) -> tuple[PackedSequence, Tensor]:
    """Run `gated_gru` on packed input while an exporter is recording. Return the packed states and the last state.

    ONNX has no packed sequences, but torch's exporter removes each packing that is directly followed by an unpacking.
    So this function unpacks its inputs, runs the padded op, and packs the states again.

    In `h0` and the last state, the samples are sorted longest first.
    """
    check_exporter_packs("GatedGRU")
    padded, lengths = pad_packed_sequence(PackedSequence(input.data, input.batch_sizes), batch_first=True)
    gates = longest_first(pad_packed_sequence(gate)[0], input, dim=1).transpose(0, 1)
    lengths = lengths.long()  # the ONNX exporter turns the lengths into int32
    states, last = gated_gru(padded, gates.flatten(1), *weights, mask=lengths, h0=h0, mode=mode, return_states=True)
    packed = pack_padded_sequence(states, lengths, batch_first=True)
    return PackedSequence(packed.data, packed.batch_sizes, input.sorted_indices, input.unsorted_indices), last
