"""`GatedGRU`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fastmc.nn.factory import Device, empty_parameter
from fastmc.ops.arguments import check_choice, check_positive
from fastmc.ops.gated_gru import MODES, gated_gru
from fastmc.ops.packing import Packing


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
        weights = self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh
        packing = None
        if isinstance(input, PackedSequence) and isinstance(gate, PackedSequence):
            if mask is not None:
                raise ValueError("GatedGRU: mask came with a PackedSequence, which has its own lengths: pass one")
            packing = Packing("GatedGRU", input)
            gate = _padded_gate(gate, input, packing)
            input, mask = packing.pad(input.data), packing.lengths
        elif isinstance(input, PackedSequence) or isinstance(gate, PackedSequence):
            raise TypeError("GatedGRU: only one of input and gate is a PackedSequence, but both or neither must be")
        result = gated_gru(input, gate, *weights, mask=mask, h0=h0, mode=self.mode, return_states=return_states)
        return (packing.pack(result[0]), result[1]) if packing is not None and return_states else result

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}, bias={self.bias}, mode={self.mode!r}"


def _padded_gate(gate: PackedSequence, input: PackedSequence, packing: Packing) -> Tensor:
    # Samples of one length may have been sorted either way, so the gate is placed by its own order.
    own = packing if gate.sorted_indices is input.sorted_indices else Packing("GatedGRU", gate)
    on_cpu = own.lengths.is_cpu and packing.lengths.is_cpu  # elsewhere the comparison would sync
    if not gate.batch_sizes.equal(input.batch_sizes) or (on_cpu and not own.lengths.equal(packing.lengths)):
        raise ValueError("GatedGRU: gate and input were packed with different lengths, but each step needs one gate")
    return own.pad(gate.data)
