"""The arithmetic of one step of each recurrent cell. It is elementwise, so it serves any tile of samples and units.

x is the projected input and u the projected state, each with its bias and with a block for each gate. A name
that starts with d is a gradient, and a prime marks the state after the step.

The GRUs. `gate` is 1 unless attention gives one. `share` is 1 - z for "gru", z for "augru", and 1 for "agru",
which has no z.

    r = sigmoid(x_r + u_r)          dx_r = du_r = dx_n * u_n * r * (1 - r)
    z = sigmoid(x_z + u_z)          dx_z = du_z = dh' * gate * (n - h) * z * (1 - z), negated for "gru"
    n = tanh(x_n + r * u_n)         dx_n = dh' * gate * share * (1 - n^2)        du_n = dx_n * r
    h' = h + gate * share * (n - h)         dh = dh' * (1 - gate * share)        dgate = sum(dh' * share * (n - h))

The LSTM, in which x and u have the same gradient. Below, dc' includes dh' * o * (1 - tanh(c')^2).

    i = sigmoid(x_i + u_i)          dx_i = dc' * g * i * (1 - i)
    f = sigmoid(x_f + u_f)          dx_f = dc' * c * f * (1 - f)
    g = tanh(x_g + u_g)             dx_g = dc' * i * (1 - g^2)
    o = sigmoid(x_o + u_o)          dx_o = dh' * tanh(c') * o * (1 - o)
    c' = f * c + i * g              dc = dc' * f
    h' = o * tanh(c')               dh = 0

dh leaves out the path through u, which the time loop adds. With K gates, forward returns a record of K + 2
blocks for backward, of which h is the first. Backward returns the K blocks of dx, and for a GRU du_n after them.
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
def _share(update: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    return update if PLAN.cell == "augru" else 1 - update


@triton.jit
def _gru_forward(
    from_input: tl.tuple,
    from_state: tl.tuple,
    state: State,
    gate: tl.tensor,
    PLAN: tl.constexpr,
) -> tuple[State, tl.tuple]:
    NEW: tl.constexpr = len(from_input) - 1
    reset = tl.sigmoid(from_input[0] + from_state[0])
    new = tanh(from_input[NEW] + reset * from_state[NEW])
    record = (state.hidden, reset, new, from_state[NEW])
    if PLAN.cell != "agru":
        update = tl.sigmoid(from_input[1] + from_state[1])
        gate = gate * _share(update, PLAN)
        record += (update,)
    return State(state.hidden + gate * (new - state.hidden), state.cell), record


@triton.jit
def _gru_backward(
    record: tl.tuple, grad: State, gate: tl.tensor, PLAN: tl.constexpr
) -> tuple[State, tl.tuple, tl.tensor]:
    hidden, reset, new, new_from_state = record[0], record[1], record[2], record[3]
    gate_grad = grad.hidden * (new - hidden)
    moved_grad = grad.hidden * gate
    update_grads = ()
    if PLAN.cell != "agru":
        update = record[4]
        update_grad = gate_grad * gate * update * (1 - update)
        update_grads = (update_grad if PLAN.cell == "augru" else -update_grad,)
        gate_grad *= _share(update, PLAN)
        moved_grad *= _share(update, PLAN)
    new_grad = moved_grad * (1 - new * new)
    grads = (new_grad * new_from_state * reset * (1 - reset),)
    grads += update_grads
    grads += (new_grad, new_grad * reset)
    return State(grad.hidden - moved_grad, grad.cell), grads, gate_grad


@triton.jit
def _lstm_forward(from_input: tl.tuple, from_state: tl.tuple, state: State) -> tuple[State, tl.tuple]:
    input_gate = tl.sigmoid(from_input[0] + from_state[0])
    forget_gate = tl.sigmoid(from_input[1] + from_state[1])
    candidate = tanh(from_input[2] + from_state[2])
    output_gate = tl.sigmoid(from_input[3] + from_state[3])
    cell = forget_gate * state.cell + input_gate * candidate
    record = (state.hidden, state.cell, input_gate, forget_gate, candidate, output_gate)
    return State(output_gate * tanh(cell), cell), record


@triton.jit
def _lstm_backward(record: tl.tuple, grad: State) -> tuple[State, tl.tuple, tl.tensor]:
    _, cell, input_gate, forget_gate, candidate, output_gate = record
    tanh_c = tanh(forget_gate * cell + input_gate * candidate)
    cell_grad = grad.cell + grad.hidden * output_gate * (1 - tanh_c * tanh_c)
    grads = (
        cell_grad * candidate * input_gate * (1 - input_gate),
        cell_grad * cell * forget_gate * (1 - forget_gate),
        cell_grad * input_gate * (1 - candidate * candidate),
        grad.hidden * tanh_c * output_gate * (1 - output_gate),
    )
    nothing = tl.zeros(cell_grad.shape, tl.float32)
    return State(nothing, cell_grad * forget_gate), grads, nothing


@triton.jit
def _widened(tiles: tl.tuple) -> tl.tuple:
    wide = ()
    for block in tl.static_range(len(tiles)):
        wide += (tiles[block].to(tl.float32),)
    return wide


@triton.jit
def cell_forward(
    from_input: tl.tuple,
    from_state: tl.tuple,
    state: State,
    gate: tl.tensor,
    PLAN: tl.constexpr,
) -> tuple[State, tl.tuple]:
    """The next state, and the step's record."""
    if PLAN.cell == "lstm":
        result = _lstm_forward(_widened(from_input), from_state, state)
    else:
        result = _gru_forward(_widened(from_input), from_state, state, gate.to(tl.float32), PLAN)
    return result


@triton.jit
def cell_backward(
    record: tl.tuple, grad: State, gate: tl.tensor, PLAN: tl.constexpr
) -> tuple[State, tl.tuple, tl.tensor]:
    """The gradients of the earlier state, of the projections, and of the gate, which is yet to be summed."""
    if PLAN.cell == "lstm":
        result = _lstm_backward(_widened(record), grad)
    else:
        result = _gru_backward(_widened(record), grad, gate.to(tl.float32), PLAN)
    return result
