"""A GRU whose update is scaled by an attention gate g at each step.

With a GRU's update gate z and candidate n, the new state is h + rate * (n - h). The rate is g * (1 - z) in mode
"dmn", g * z in mode "augru", and g in mode "agru", which has no update gate.
"""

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
    keep = kept(mask, input, "gated_gru: mask")

    def step(current: Tensor, state: list[Tensor]) -> list[Tensor]:
        [hidden] = state
        *from_input, rate = current.split(size, 1)
        from_state = F.linear(hidden, weight_hh, bias_hh).split(size, 1)
        # The blocks are reset, update (unless the mode is "agru") and candidate.
        reset = (from_input[0] + from_state[0]).sigmoid()
        candidate = (from_input[-1] + reset * from_state[-1]).tanh()
        if mode != "agru":
            update = (from_input[1] + from_state[1]).sigmoid()
            rate = rate * (update if mode == "augru" else 1 - update)
        return [hidden + rate * (candidate - hidden)]

    projected = F.linear(torch.where(keep.unsqueeze(2), input, 0), weight_ih, bias_ih)
    # `scan` takes one input sequence, so the gate travels as its last column.
    with_gate = torch.cat([projected, torch.where(keep, gate, 0).unsqueeze(2)], 2)
    states, [last] = scan(step, with_gate, keep, [input.new_zeros((input.shape[0], size)) if h0 is None else h0])
    return [last, states] if return_states else [last]
