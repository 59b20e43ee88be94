"""The gated GRU as a Python loop over the steps, after one matrix product that projects the inputs of all of them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmc import reference
from fastmc.backends.calls import GatedGRU
from fastmc.backends.stock.dtypes import in_one_dtype
from fastmc.backends.stock.padding import flags, zeroed


def gated_gru(call: GatedGRU) -> list[Tensor]:
    (batch, steps, _), size = call.input.shape, call.weight_hh.shape[1]
    call = in_one_dtype(call)
    if steps == 0:
        # The reference gives every input a gradient of zeros.
        weights = call.weight_ih, call.weight_hh, call.bias_ih, call.bias_hh
        return reference.gated_gru(call.input, call.gate, *weights, call.mask, call.h0, call.mode, call.return_states)
    keep = flags(call.mask, call.input, "gated_gru: mask")
    keep = None if keep is None else keep.unsqueeze(2)
    # A gate of zero leaves the state alone, so the loop needs no mask.
    gates = zeroed(call.gate.unsqueeze(2), keep)
    projected = F.linear(zeroed(call.input, keep), call.weight_ih, call.bias_ih)
    blocks = [call.weight_hh.shape[0] - size, size]  # the sizes of the gates and of the candidate
    # The x_ terms come from the input, and the h_ terms from the state.
    x_gates, x_candidates = (x.unbind(1) for x in projected.split(blocks, 2))

    state, states = call.input.new_zeros((batch, size)) if call.h0 is None else call.h0, []
    for x_gate, x_candidate, rate in zip(x_gates, x_candidates, gates.unbind(1), strict=True):
        h_gate, h_candidate = F.linear(state, call.weight_hh, call.bias_hh).split(blocks, 1)
        reset = (x_gate + h_gate).sigmoid()
        if call.mode != "agru":
            reset, update = reset.chunk(2, 1)
            rate = rate * update if call.mode == "augru" else torch.addcmul(rate, rate, update, value=-1)
        state = state.lerp(torch.addcmul(x_candidate, reset, h_candidate).tanh(), rate)
        if call.return_states:
            states.append(state)
    return [state, zeroed(torch.stack(states, 1), keep)] if call.return_states else [state]
