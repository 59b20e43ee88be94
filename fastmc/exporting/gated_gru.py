"""The gated GRU as a loop in the exported graph, since ONNX's own GRU operator has no input for an attention gate."""

import torch.nn.functional as F
from torch import Tensor

from fastmc import cells
from fastmc.backends.calls import GatedGRU
from fastmc.backends.stock.dtypes import in_one_dtype
from fastmc.backends.stock.padding import flags, zeroed
from fastmc.exporting.time_loop import gated_step, time_loop
from fastmc.tracing import dense


def gated_gru(call: GatedGRU) -> list[Tensor]:
    call = in_one_dtype(call)
    rows, size = map(int, call.weight_hh.shape)
    keep = flags(call.mask, call.input, "gated_gru: mask")
    keep = None if keep is None else keep.unsqueeze(2)
    # A gate of zero leaves the state alone, so the loop needs no mask.
    input, gates = (dense(zeroed(x, keep).transpose(0, 1)) for x in (call.input, call.gate.unsqueeze(2)))
    projected = F.linear(input, call.weight_ih, call.bias_ih)
    state = input.new_zeros((input.shape[1], size)) if call.h0 is None else call.h0
    weights = [call.weight_hh, input.new_zeros(rows) if call.bias_hh is None else call.bias_hh]
    last, *history = time_loop(gated_step(cells.named(call.mode)), state, projected, gates, weights, call.return_states)
    return [last, *(dense(zeroed(states.transpose(0, 1), keep)) for states in history)]
