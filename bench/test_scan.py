"""`fastmc.scan` beside well-written loops, which take the input's product once for all steps and compile their step."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

import fastmc
from bench.conftest import Compare
from fastmc.benchmarks.measure import OURS

State = tuple[Tensor, ...]


def lstm(x: Tensor, u: Tensor, state: State) -> State:
    i, f, g, o = (x + u).chunk(4, 1)
    c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def layer_norm_lstm(x: Tensor, u: Tensor, state: State) -> State:
    return lstm(x, F.layer_norm(u, u.shape[1:]), state)


def gru(x: Tensor, u: Tensor, state: State) -> State:
    (x_r, x_z, x_n), (u_r, u_z, u_n) = x.chunk(3, 1), u.chunk(3, 1)
    return (torch.lerp((x_n + (x_r + u_r).sigmoid() * u_n).tanh(), state[0], (x_z + u_z).sigmoid()),)


def slstm(x: Tensor, u: Tensor, state: State) -> State:
    i, f, z, o = (x + u).chunk(4, 1)
    log_f = F.logsigmoid(f) + state[3]
    largest = torch.maximum(i, log_f)
    i, f = (i - largest).exp(), (log_f - largest).exp()
    c, n = f * state[1] + i * z.tanh(), f * state[2] + i
    return o.sigmoid() * c / n.clamp(min=1e-6), c, n, largest


# Each is a step from the two projections, its gates, its state's parts, the batch, the length, the width, and our own
# layer for that cell if there is one.
CELLS: dict[str, tuple[Callable[[Tensor, Tensor, State], State], int, int, int, int, int, Any]] = {
    "Layer-norm LSTM 128, 32 x 100 steps": (layer_norm_lstm, 4, 2, 32, 100, 128, None),
    "Layer-norm LSTM 128, 1 x 200 steps": (layer_norm_lstm, 4, 2, 1, 200, 128, None),
    "sLSTM 64, 8 x 256 steps": (slstm, 4, 4, 8, 256, 64, None),
    "LSTM 128, 32 x 100 steps": (lstm, 4, 2, 32, 100, 128, fastmc.nn.LSTM),
    "GRU 256, 16 x 64 steps": (gru, 3, 1, 16, 64, 256, fastmc.nn.GRU),
}


@pytest.mark.usefixtures("cpu_float32")
@pytest.mark.parametrize("label", ["forward", "training"])
@pytest.mark.parametrize("name", CELLS)
def test_scan(compare: Compare, pytestconfig: pytest.Config, name: str, label: str) -> None:
    formula, gates, parts, batch, length, width, built_in = CELLS[name]
    on_input, on_state = (torch.nn.Linear(width, gates * width) for _ in range(2))
    x, start = torch.randn(batch, length, width, requires_grad=True), tuple(torch.zeros(parts, batch, width))

    def step(projected: Tensor, state: State) -> State:
        return formula(projected, on_state(state[0]), state)

    def loop(step: Callable[[Tensor, State], State]) -> Tensor:
        state, outputs = start, []
        for projected in on_input(x).unbind(1):
            state = step(projected, state)
            outputs.append(state[0])
        return torch.stack(outputs, 1)

    torch.compiler.reset()
    forwards = {
        OURS: lambda: fastmc.scan(lambda x, state: step(on_input(x), state), x, start)[0],
        "loop": partial(loop, step),
    }
    if not pytestconfig.getoption("no_compile"):
        forwards["compiled step"] = partial(loop, torch.compile(step, dynamic=False))
    layers = torch.nn.ModuleList([on_input, on_state])
    if built_in:
        layers.append(built_in(width, width, batch_first=True))
        forwards["built-in"] = lambda: layers[2](x)[0]
    torch.testing.assert_close(forwards[OURS]()[:, :20], loop(step)[:, :20], rtol=1e-3, atol=1e-3)
    upstream, leaves = torch.randn_like(x), [x, *layers.parameters()]

    def run(forward: Callable[[], Tensor]) -> Any:
        return forward() if label == "forward" else torch.autograd.grad(forward(), leaves, upstream, allow_unused=True)

    with torch.set_grad_enabled(label == "training"):
        calls = {key: partial(run, forward) for key, forward in forwards.items()}
        compare("scan", f"{name}, {label}", calls, extras=["built-in"] if built_in else [], rounds=3)
