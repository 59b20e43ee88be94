"""The attention-gated GRU of Dynamic Memory Networks and DIEN."""

from collections.abc import Sequence
from typing import Any, get_args

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from fastmc.backends.calls import GatedGRU, GatedMode
from fastmc.ops.arguments import Arguments, check_choice
from fastmc.ops.fused import FusedOp
from fastmc.ops.packing import check_exporter_packs, longest_first
from fastmc.ops.recurrent import Weights

MODES = get_args(GatedMode)


def _shapes(call: GatedGRU) -> list[tuple[int, ...]]:
    batch, size = call.packed_batch or call.input.shape[0], call.weight_hh.shape[1]
    return [(batch, size), (*call.gate.shape, size)] if call.return_states else [(batch, size)]


def _flops(call: GatedGRU) -> int:
    return 2 * call.gate.numel() * (call.weight_ih.numel() + call.weight_hh.numel())


def _without_update(x: Tensor) -> Tensor:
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
    if size == 0 or (rows != 3 * size and (mode != "agru" or rows != 2 * size)):
        expected = "[3H,H] or [2H,H]" if mode == "agru" else "[3H,H]"
        raise ValueError(f"gated_gru: weight_hh has shape {tuple(weight_hh.shape)}, but mode {mode!r} needs {expected}")
    weight_ih = check.required("weight_ih", weight_ih, (rows, width), "a row for each row of weight_hh")
    bias_ih = check.optional("bias_ih", bias_ih, (rows,), "an entry for each row of weight_hh")
    bias_hh = check.optional("bias_hh", bias_hh, (rows,), "an entry for each row of weight_hh")
    if mode == "agru" and rows == 3 * size:
        weight_ih = check.convert("weight_ih", weight_ih, _without_update)
        weight_hh = check.convert("weight_hh", weight_hh, _without_update)
        bias_ih = None if bias_ih is None else check.convert("bias_ih", bias_ih, _without_update)
        bias_hh = None if bias_hh is None else check.convert("bias_hh", bias_hh, _without_update)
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


_OP = FusedOp("gated_gru", GatedGRU, _build, shapes=_shapes, flops=_flops)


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
) -> Any:
    """A GRU whose state moves, at each step, only as far as an attention gate lets it.

    With the GRU's candidate `n` and update gate `z`, a step is `h += gate * share * (n - h)`.

    Args:
        input: [B,T,I].
        gate: [B,T].
        weight_ih: [3H,I], as in `torch.nn.GRUCell`. "agru" also takes [2H,I], with no update block.
        weight_hh: [3H,H], likewise.
        bias_ih: [3H], likewise.
        bias_hh: [3H], likewise.
        mask: bool or integer [B,T], where nonzero keeps, or integer lengths [B].
        h0: the initial state [B,H]; zeros by default.
        mode: `share` is `1 - z` for "dmn", 1 for "agru" (DMN+, DIEN) and `z` for "augru" (DIEN).
        return_states: also return the state after every step, with zeros in the padding.

    Returns:
        The last state [B,H], or `(states [B,T,H], last)`.
    """
    outputs = _OP(input, gate, weight_ih, weight_hh, bias_ih, bias_hh, mask, h0, mode, return_states, None, 0)
    return (outputs[1], outputs[0]) if return_states else outputs[0]


def packed_gated_gru(
    input: PackedSequence, gate: Tensor, weights: Weights, h0: Tensor | None, mode: str, return_states: bool
) -> Sequence[Tensor]:
    """The last state, then the states' rows if asked for. `gate` has an entry for each of the input's rows.

    `h0` and the last state have the samples longest first.
    """
    packing = input.batch_sizes, int(input.batch_sizes[0])
    return _OP(input.data, gate, *weights, None, h0, mode, return_states, *packing)


def exported_packed_gated_gru(
    input: PackedSequence, gate: PackedSequence, weights: Weights, h0: Tensor | None, mode: str
) -> tuple[PackedSequence, Tensor]:
    """The states and the last state, for `tracing.exporter()`. `h0` and the last state have the samples longest first.

    ONNX has no packed rows. Its exporter takes out each packing that is padded again, with nothing in between.
    """
    check_exporter_packs("GatedGRU")
    padded, lengths = pad_packed_sequence(PackedSequence(input.data, input.batch_sizes), batch_first=True)
    gates = longest_first(pad_packed_sequence(gate)[0], input, dim=1).transpose(0, 1)
    lengths = lengths.long()  # in ONNX they have become int32
    states, last = gated_gru(padded, gates.flatten(1), *weights, mask=lengths, h0=h0, mode=mode, return_states=True)
    packed = pack_padded_sequence(states, lengths, batch_first=True)
    return PackedSequence(packed.data, packed.batch_sizes, input.sorted_indices, input.unsorted_indices), last
