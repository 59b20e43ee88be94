"""The arithmetic of one step of each recurrent cell. It is elementwise, so it works on any tile of samples and units.

x = input @ W_ih.T + b_ih and u = h @ W_hh.T + b_hh are the projections of the input and the state. Each has one block
of H columns for each of the cell's K gates. A name that starts with d is a gradient, and a prime marks the state after
the step.

In the GRUs, `gate` is the step's attention gate, or 1 if there is none. `share` is the candidate's share of the new
state: 1 - z for "gru", z for "augru", and 1 for "agru", which has no z.

    r = sigmoid(x_r + u_r)          dx_r = du_r = dx_n * u_n * r * (1 - r)
    z = sigmoid(x_z + u_z)          dx_z = du_z = dh' * gate * (n - h) * z * (1 - z), negated for "gru"
    n = tanh(x_n + r * u_n)         dx_n = dh' * gate * share * (1 - n^2)        du_n = dx_n * r
    h' = h + gate * share * (n - h)         dh = dh' * (1 - gate * share)        dgate = sum(dh' * share * (n - h))

In the LSTM, x and u have the same gradient. Below, dc' includes dh' * o * (1 - tanh(c')^2).

    i = sigmoid(x_i + u_i)          dx_i = dc' * g * i * (1 - i)
    f = sigmoid(x_f + u_f)          dx_f = dc' * c * f * (1 - f)
    g = tanh(x_g + u_g)             dx_g = dc' * i * (1 - g^2)
    o = sigmoid(x_o + u_o)          dx_o = dh' * tanh(c') * o * (1 - o)
    c' = f * c + i * g              dc = dc' * f
    h' = o * tanh(c')               dh = 0

dh leaves out the path through u, which the time loop adds. Forward returns K + 2 blocks of activations to be saved,
and backward returns the blocks of the projections' gradients:

              activations             gradients
    GRU       h, r, n, u_n, z         dx_r, dx_z, dx_n, du_n        ("agru" has no z and no dx_z)
    LSTM      h, c, i, f, g, o        dx_i, dx_f, dx_g, dx_o
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastmc._kernels.tiles import tanh


class State(NamedTuple):
    """Tiles of the state or of its gradient, or the tensors that hold them. A GRU ignores `cell`."""

    hidden: Any
    cell: Any


@triton.jit
def _candidate_share(update_gate: tl.tensor, META: tl.constexpr) -> tl.tensor:
    return update_gate if META.cell == "augru" else 1 - update_gate


@triton.jit
def _gru_forward(
    from_input: tl.tuple,
    from_state: tl.tuple,
    state: State,
    gate: tl.tensor,
    META: tl.constexpr,
) -> tuple[State, tl.tuple]:
    NEW: tl.constexpr = len(from_input) - 1  # the block of the candidate n
    reset_gate = tl.sigmoid(from_input[0] + from_state[0])
    candidate = tanh(from_input[NEW] + reset_gate * from_state[NEW])
    activations = (state.hidden, reset_gate, candidate, from_state[NEW])
    if META.cell != "agru":
        update_gate = tl.sigmoid(from_input[1] + from_state[1])
        gate = gate * _candidate_share(update_gate, META)
        activations += (update_gate,)
    return State(state.hidden + gate * (candidate - state.hidden), state.cell), activations


@triton.jit
def _gru_backward(
    activations: tl.tuple, grad: State, gate: tl.tensor, META: tl.constexpr
) -> tuple[State, tl.tuple, tl.tensor]:
    hidden, reset_gate, candidate, candidate_from_state = activations[0], activations[1], activations[2], activations[3]
    gate_grad = grad.hidden * (candidate - hidden)
    candidate_grad = grad.hidden * gate
    update_grads = ()
    if META.cell != "agru":
        update_gate = activations[4]
        update_grad = gate_grad * gate * update_gate * (1 - update_gate)
        update_grads = (update_grad if META.cell == "augru" else -update_grad,)
        gate_grad *= _candidate_share(update_gate, META)
        candidate_grad *= _candidate_share(update_gate, META)
    pre_tanh_grad = candidate_grad * (1 - candidate * candidate)
    grads = (pre_tanh_grad * candidate_from_state * reset_gate * (1 - reset_gate),)
    grads += update_grads
    grads += (pre_tanh_grad, pre_tanh_grad * reset_gate)
    return State(grad.hidden - candidate_grad, grad.cell), grads, gate_grad


@triton.jit
def _lstm_forward(from_input: tl.tuple, from_state: tl.tuple, state: State) -> tuple[State, tl.tuple]:
    input_gate = tl.sigmoid(from_input[0] + from_state[0])
    forget_gate = tl.sigmoid(from_input[1] + from_state[1])
    candidate = tanh(from_input[2] + from_state[2])
    output_gate = tl.sigmoid(from_input[3] + from_state[3])
    cell = forget_gate * state.cell + input_gate * candidate
    activations = (state.hidden, state.cell, input_gate, forget_gate, candidate, output_gate)
    return State(output_gate * tanh(cell), cell), activations


@triton.jit
def _lstm_backward(activations: tl.tuple, grad: State) -> tuple[State, tl.tuple, tl.tensor]:
    _, cell, input_gate, forget_gate, candidate, output_gate = activations
    tanh_c = tanh(forget_gate * cell + input_gate * candidate)
    cell_grad = grad.cell + grad.hidden * output_gate * (1 - tanh_c * tanh_c)
    grads = (
        cell_grad * candidate * input_gate * (1 - input_gate),
        cell_grad * cell * forget_gate * (1 - forget_gate),
        cell_grad * input_gate * (1 - candidate * candidate),
        grad.hidden * tanh_c * output_gate * (1 - output_gate),
    )
    zero = tl.zeros(cell_grad.shape, tl.float32)
    return State(zero, cell_grad * forget_gate), grads, zero


@triton.jit
def _to_float32(tiles: tl.tuple) -> tl.tuple:
    converted = ()
    for block in tl.static_range(len(tiles)):
        converted += (tiles[block].to(tl.float32),)
    return converted


@triton.jit
def cell_forward(
    from_input: tl.tuple,
    from_state: tl.tuple,
    state: State,
    gate: tl.tensor,
    META: tl.constexpr,
) -> tuple[State, tl.tuple]:
    """Return the next state and the activations to save. `from_input` and `from_state` are the blocks of x and u."""
    if META.cell == "lstm":
        result = _lstm_forward(_to_float32(from_input), from_state, state)
    else:
        result = _gru_forward(_to_float32(from_input), from_state, state, gate.to(tl.float32), META)
    return result


@triton.jit
def cell_backward(
    activations: tl.tuple, grad: State, gate: tl.tensor, META: tl.constexpr
) -> tuple[State, tl.tuple, tl.tensor]:
    """Return the gradients of the previous state, of the projections, and of the gate before its sum over the units."""
    if META.cell == "lstm":
        result = _lstm_backward(_to_float32(activations), grad)
    else:
        result = _gru_backward(_to_float32(activations), grad, gate.to(tl.float32), META)
    return result
