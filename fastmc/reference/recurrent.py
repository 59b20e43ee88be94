"""One GRU or LSTM layer, in one direction or both, over the kept steps of each sample."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmc.reference.masks import kept
from fastmc.reference.scan import scan


def _gru_step(weight: Tensor, bias: Tensor | None, projected: Tensor, state: list[Tensor]) -> list[Tensor]:
    from_input, from_state = projected.chunk(3, 1), F.linear(state[0], weight, bias).chunk(3, 1)
    reset, update = ((from_input[i] + from_state[i]).sigmoid() for i in (0, 1))
    candidate = (from_input[2] + reset * from_state[2]).tanh()
    return [candidate + update * (state[0] - candidate)]


def _lstm_step(weight: Tensor, bias: Tensor | None, projected: Tensor, state: list[Tensor]) -> list[Tensor]:
    input_gate, forget_gate, candidate, output_gate = (projected + F.linear(state[0], weight, bias)).chunk(4, 1)
    cell = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * candidate.tanh()
    return [output_gate.sigmoid() * cell.tanh(), cell]


def recurrent(
    input: Tensor,
    mask: Tensor | None,
    h0: Tensor | None,
    c0: Tensor | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None,
    bias_hh: Tensor | None,
    reverse_weight_ih: Tensor | None,
    reverse_weight_hh: Tensor | None,
    reverse_bias_ih: Tensor | None,
    reverse_bias_hh: Tensor | None,
    reset: Tensor | None,
    cell: str,
    bidirectional: bool,
) -> list[Tensor]:
    keep = kept(mask, input, f"{cell.upper()}: mask")
    input = torch.where(keep.unsqueeze(2), input, 0)
    zeros = input.new_zeros((input.shape[0], weight_hh.shape[1]))
    step, initial = (_lstm_step, [h0, c0]) if cell == "lstm" else (_gru_step, [h0])
    directions = [(weight_ih, weight_hh, bias_ih, bias_hh)]
    if bidirectional:
        assert reverse_weight_ih is not None
        assert reverse_weight_hh is not None
        directions.append((reverse_weight_ih, reverse_weight_hh, reverse_bias_ih, reverse_bias_hh))

    histories, finals = [], []
    for index, (w_ih, w_hh, b_ih, b_hh) in enumerate(directions):
        state = [zeros if start is None else start[index] for start in initial]
        history, state = scan(partial(step, w_hh, b_hh), F.linear(input, w_ih, b_ih), keep, state, index == 1, reset)
        histories.append(history)
        finals.append(state)
    return [torch.cat(histories, 2), *(torch.stack(parts) for parts in zip(*finals, strict=True))]
