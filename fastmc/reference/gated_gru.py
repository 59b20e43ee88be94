"""A GRU whose update is scaled by an attention gate at each step."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmc.reference.masks import kept
from fastmc.reference.scan import scan


def gated_gru(
    input: Tensor,
    gate: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None,
    bias_hh: Tensor | None,
    mask: Tensor | None,
    h0: Tensor | None,
    mode: str,
    return_states: bool,
) -> list[Tensor]:
    size = weight_hh.shape[1]
    valid = kept(mask, input, "gated_gru: mask")

    def step(current: Tensor, state: list[Tensor]) -> list[Tensor]:
        [hidden] = state
        *from_input, share = current.split(size, 1)
        from_state = F.linear(hidden, weight_hh, bias_hh).split(size, 1)
        candidate = (from_input[-1] + (from_input[0] + from_state[0]).sigmoid() * from_state[-1]).tanh()
        if mode != "agru":
            update = (from_input[1] + from_state[1]).sigmoid()
            share = share * (update if mode == "augru" else 1 - update)
        return [hidden + share * (candidate - hidden)]

    projected = F.linear(torch.where(valid.unsqueeze(2), input, 0), weight_ih, bias_ih)
    with_gate = torch.cat([projected, torch.where(valid, gate, 0).unsqueeze(2)], 2)
    states, [last] = scan(step, with_gate, valid, [input.new_zeros((input.shape[0], size)) if h0 is None else h0])
    return [last, states] if return_states else [last]
