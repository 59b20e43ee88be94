"""One step of each recurrence, in the form that `time_loop` takes.

Each step function maps `(state, projected, control, weights)` to the next state. `projected` is the step's input times
`weight_ih`, plus the bias, which is computed for all the steps before the loop.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def _update_and_candidate(state: Tensor, projected: Tensor, weights: list[Tensor]) -> tuple[Tensor, Tensor]:
    """A GRU's update gate z and candidate state n. `weights` holds `weight_hh` and `bias_hh`."""
    input_reset, input_update, input_new = projected.chunk(3, 1)
    state_reset, state_update, state_new = F.linear(state, weights[0], weights[1]).chunk(3, 1)
    candidate = (input_new + (input_reset + state_reset).sigmoid() * state_new).tanh()
    return (input_update + state_update).sigmoid(), candidate


def gru_cell(
    input: Tensor, state: Tensor, weight_ih: Tensor, weight_hh: Tensor, bias_ih: Tensor, bias_hh: Tensor
) -> Tensor:
    """A replacement for `torch.gru_cell`.

    One ONNX exporter cannot always translate that operator, and the other fixes its batch size if the example's is 1.
    """
    update, candidate = _update_and_candidate(state, F.linear(input, weight_ih, bias_ih), [weight_hh, bias_hh])
    return candidate + update * (state - candidate)


# The three modes of the gated GRU. Their control input is the attention gate [B,1].


def dmn(state: Tensor, projected: Tensor, gate: Tensor, weights: list[Tensor]) -> Tensor:
    update, candidate = _update_and_candidate(state, projected, weights)
    return state + (gate - gate * update) * (candidate - state)


def augru(state: Tensor, projected: Tensor, gate: Tensor, weights: list[Tensor]) -> Tensor:
    update, candidate = _update_and_candidate(state, projected, weights)
    return state + gate * update * (candidate - state)


def agru(state: Tensor, projected: Tensor, gate: Tensor, weights: list[Tensor]) -> Tensor:
    input_reset, input_new = projected.chunk(2, 1)
    state_reset, state_new = F.linear(state, weights[0], weights[1]).chunk(2, 1)
    candidate = (input_new + (input_reset + state_reset).sigmoid() * state_new).tanh()
    return state + gate * (candidate - state)


# GRU and LSTM. Their control input is two flags [B,2]: whether the step is kept, and whether the state is reset first.


def gru(state: Tensor, projected: Tensor, flags: Tensor, weights: list[Tensor]) -> Tensor:
    hidden = state.masked_fill(flags[:, 1:], 0.0)
    update, candidate = _update_and_candidate(hidden, projected, weights)
    return torch.where(flags[:, :1], candidate + update * (hidden - candidate), state)


def _hidden_and_cell(state: Tensor, projected: Tensor, flags: Tensor, weight_hh: Tensor) -> tuple[Tensor, Tensor]:
    """An LSTM's new h and c. `state` is h and c concatenated, and `projected` includes both biases."""
    state, size = state.masked_fill(flags[:, 1:], 0.0), weight_hh.size(1)
    input_gate, forget_gate, candidate, output_gate = (projected + F.linear(state[:, :size], weight_hh)).chunk(4, 1)
    cell = forget_gate.sigmoid() * state[:, size:] + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell


def lstm(state: Tensor, projected: Tensor, flags: Tensor, weights: list[Tensor]) -> Tensor:
    hidden, cell = _hidden_and_cell(state, projected, flags, weights[0])
    return torch.where(flags[:, :1], torch.cat([hidden, cell], 1), state)


def projected_lstm(state: Tensor, projected: Tensor, flags: Tensor, weights: list[Tensor]) -> Tensor:
    """An LSTM with `proj_size`. `weights` holds `weight_hh` and `weight_hr`."""
    hidden, cell = _hidden_and_cell(state, projected, flags, weights[0])
    return torch.where(flags[:, :1], torch.cat([F.linear(hidden, weights[1]), cell], 1), state)
