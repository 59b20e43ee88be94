"""The attention-gated GRU as a module."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fastmc import tracing
from fastmc.nn.factory import Device, empty_parameter
from fastmc.ops.arguments import check_choice, check_positive
from fastmc.ops.gated_gru import MODES, exported_packed_gated_gru, gated_gru, packed_gated_gru
from fastmc.ops.packing import in_batch_order, longest_first, steps_and_ranks
from fastmc.ops.recurrent import Weights


class GatedGRU(torch.nn.Module):
    """An attention-gated GRU over a whole sequence. See `gated_gru`.

    The parameters are those of `torch.nn.GRUCell`; mode "agru" has no update block.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        *,
        mode: str = "dmn",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        input_size = check_positive("GatedGRU", "input_size", input_size)
        hidden_size = check_positive("GatedGRU", "hidden_size", hidden_size)
        check_choice("GatedGRU", "mode", mode, MODES)
        self.input_size, self.hidden_size, self.bias, self.mode = input_size, hidden_size, bias, mode
        rows = (2 if mode == "agru" else 3) * hidden_size
        self.weight_ih = empty_parameter(rows, input_size, device=device, dtype=dtype)
        self.weight_hh = empty_parameter(rows, hidden_size, device=device, dtype=dtype)
        self.bias_ih = empty_parameter(rows, device=device, dtype=dtype) if bias else None
        self.bias_hh = empty_parameter(rows, device=device, dtype=dtype) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.hidden_size**-0.5
        for parameter in self.parameters():
            torch.nn.init.uniform_(parameter, -bound, bound)

    def forward(
        self,
        input: Tensor | PackedSequence,
        gate: Tensor | PackedSequence,
        *,
        mask: Tensor | None = None,
        h0: Tensor | None = None,
        return_states: bool = False,
    ) -> Any:
        """The last state [B,H], or `(states, last)`.

        If `input` is packed, so are `gate` and the states. `h0` and the last state stay in the batch's
        own order, as with `torch.nn.GRU`.
        """
        weights = Weights(self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh)
        if not isinstance(input, PackedSequence) and not isinstance(gate, PackedSequence):
            return gated_gru(input, gate, *weights, mask=mask, h0=h0, mode=self.mode, return_states=return_states)
        if not isinstance(input, PackedSequence) or not isinstance(gate, PackedSequence):
            raise TypeError("GatedGRU: only one of input and gate is a PackedSequence, but both or neither must be")
        if mask is not None:
            raise ValueError("GatedGRU: mask came with a PackedSequence, which has its own lengths: pass one")
        h0 = longest_first(h0, input, dim=0)
        states: PackedSequence | None
        if tracing.exporter():
            states, last = exported_packed_gated_gru(input, gate, weights, h0, self.mode)
        else:
            last, *rows = packed_gated_gru(input, _gate_rows(gate, input), weights, h0, self.mode, return_states)
            states = PackedSequence(rows[0], *input[1:]) if return_states else None
        last = in_batch_order(last, input, dim=0)
        return (states, last) if return_states else last

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}, bias={self.bias}, mode={self.mode!r}"


def _gate_rows(gate: PackedSequence, input: PackedSequence) -> Tensor:
    """The gate for each of the input's rows. Samples of one length may have been sorted either way."""
    problem = "GatedGRU: gate and input were packed with different lengths, but each step needs one gate"
    if not gate.batch_sizes.equal(input.batch_sizes):
        raise ValueError(problem)
    if gate.sorted_indices is input.sorted_indices:
        return gate.data
    steps, ranks = steps_and_ranks(gate.batch_sizes, len(gate.data))
    places = torch.arange(int(gate.batch_sizes[0]), device=gate.data.device)
    places = longest_first(in_batch_order(places, gate, dim=0), input, dim=0)  # of the input's samples, in the gate
    # On a GPU the comparison would have to wait for it.
    if places.is_cpu and bool((places[ranks] >= gate.batch_sizes[steps]).any()):
        raise ValueError(problem)
    first_rows, ranks = (
        x.to(places.device, non_blocking=True) for x in (torch.arange(len(ranks), device="cpu") - ranks, ranks)
    )
    return gate.data.index_select(0, (first_rows + places[ranks]).clamp(max=len(ranks) - 1))
