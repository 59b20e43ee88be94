"""One step of each recurrence, for `time_loop`. `projected` is the step's input times `weight_ih`, with its bias."""

import torch
import torch.nn.functional as F
from torch import Tensor


def _update_and_candidate(state: Tensor, projected: Tensor, weights: list[Tensor]) -> tuple[Tensor, Tensor]:
    """A GRU's z and n. `weights` are its `weight_hh` and `bias_hh`."""
    input_reset, input_update, input_new = projected.chunk(3, 1)
    state_reset, state_update, state_new = F.linear(state, weights[0], weights[1]).chunk(3, 1)
    candidate = (input_new + (input_reset + state_reset).sigmoid() * state_new).tanh()
    return (input_update + state_update).sigmoid(), candidate


def gru_cell(
    input: Tensor, state: Tensor, weight_ih: Tensor, weight_hh: Tensor, bias_ih: Tensor, bias_hh: Tensor
) -> Tensor:
    """`torch.gru_cell`, which one ONNX exporter cannot always translate, and the other fixes at a batch of 1."""
    update, candidate = _update_and_candidate(state, F.linear(input, weight_ih, bias_ih), [weight_hh, bias_hh])
    return candidate + update * (state - candidate)


# The gated GRUs. Their control is the gate [B,1].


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


# GRU and LSTM. Their control is two flags [B,2]: whether the step is kept, and whether it starts from zeros.


def gru(state: Tensor, projected: Tensor, flags: Tensor, weights: list[Tensor]) -> Tensor:
    hidden = state.masked_fill(flags[:, 1:], 0.0)
    update, candidate = _update_and_candidate(hidden, projected, weights)
    return torch.where(flags[:, :1], candidate + update * (hidden - candidate), state)


def _hidden_and_cell(state: Tensor, projected: Tensor, flags: Tensor, weight_hh: Tensor) -> tuple[Tensor, Tensor]:
    """An LSTM's new h and c. The state is h and c side by side, and `projected` has both biases."""
    state, size = state.masked_fill(flags[:, 1:], 0.0), weight_hh.size(1)
    input_gate, forget_gate, candidate, output_gate = (projected + F.linear(state[:, :size], weight_hh)).chunk(4, 1)
    cell = forget_gate.sigmoid() * state[:, size:] + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell


def lstm(state: Tensor, projected: Tensor, flags: Tensor, weights: list[Tensor]) -> Tensor:
    hidden, cell = _hidden_and_cell(state, projected, flags, weights[0])
    return torch.where(flags[:, :1], torch.cat([hidden, cell], 1), state)


def projected_lstm(state: Tensor, projected: Tensor, flags: Tensor, weights: list[Tensor]) -> Tensor:
    hidden, cell = _hidden_and_cell(state, projected, flags, weights[0])
    return torch.where(flags[:, :1], torch.cat([F.linear(hidden, weights[1]), cell], 1), state)
