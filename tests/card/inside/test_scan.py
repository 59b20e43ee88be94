"""`scan` and the layers that share its generated kernels, from their trial on."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import fastmc
from fastmc import backends
from fastmc.backends.triton import traced_scan
from fastmc.runtime import choosing
from tests.card import device
from tests.card.cases import error, recurrent, results, traced
from tests.card.inside.conftest import our_warnings

SMALL = partial(traced, "normed", 8)


@contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def run_right(case):
    """Let fastmc choose the backend, and check the results. Return the Triton kernels of a call after the trial."""
    results(case, 0, "float32", True, None)
    with device.watching("random") as log:
        found = results(case, 1, "float32", True, None)
    assert not log.faults
    for name, expected in results(case, 1, "float32", True, "reference").items():
        assert error(found[name], expected) <= 1e-5, name
    return {x.kernel for x in log.triton}


@pytest.mark.parametrize("case", [SMALL, partial(recurrent, "LSTM", 8, 8, proj_size=4)], ids=["scan", "proj_size"])
def test_generated_kernels_serve_after_their_trial(clock, case):
    with our_warnings() as messages:
        assert {"traced_forward", "traced_backward"} <= run_right(case)
    assert not messages


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_the_launches_are_few_at_any_length_and_never_wait(clock):
    for steps in (3, 20):
        layer, tensors, options = SMALL(steps=steps)
        tensors, mask = [x.cuda().requires_grad_() for x in tensors], options["mask"].cuda()
        leaves = [*tensors, *layer.cuda().parameters()]
        grads = [torch.ones_like(y) for y in tree_leaves(layer(*tensors, mask=mask))]
        with never_waiting():
            with device.watching() as forward:
                outputs = tree_leaves(layer(*tensors, mask=mask))
            with device.watching() as backward:
                torch.autograd.grad(outputs, leaves, grads)
        counts = [len(log.triton) + len(log.torch) for log in (forward, backward)]
        assert "traced_forward" in [x.kernel for x in forward.triton]
        assert counts[0] <= 6, forward
        assert sum(counts) <= 20, backward


def test_slower_kernels_leave_the_cell_to_its_own_loop_in_silence(clock):
    clock.our_cost = 1e6
    with our_warnings() as messages:
        assert not run_right(SMALL)
    assert clock.passes["scan", "backward"]
    assert not messages


def test_a_wrong_gradient_is_caught_by_the_trial(clock, monkeypatch):
    def wrong(call, saved, output_grads, grads):
        traced_scan.backward(call, saved, output_grads, grads)
        grads.state.mul_(1.01)

    monkeypatch.setattr(backends.launcher("triton", "scan"), "backward", wrong)
    with our_warnings() as messages:
        assert not run_right(SMALL)
    assert ["wrong results in backward" in x for x in messages] == [True]


def test_a_cell_that_the_generator_declines_runs_as_a_loop_and_says_why(clock):
    x, h = torch.randn(2, 3, 1025).cuda(), torch.zeros(2, 1025).cuda()
    with our_warnings() as messages:
        outputs, _ = fastmc.scan(lambda x, h: x + h, x, h)
    torch.testing.assert_close(outputs.cpu(), x.cpu().cumsum(1))
    assert ["widths up to 1024" in x for x in messages] == [True]
    assert not clock.passes


def test_random_numbers_and_a_scalar_from_the_cpu():
    x, scale = torch.ones(4, 20, 16, device="cuda"), torch.tensor(3.0, requires_grad=True)
    with fastmc.use_backend("triton"), device.watching() as log:
        outputs, _ = fastmc.scan(lambda x, h: F.dropout(x, 0.5) * scale + 0 * h, x, x[:, 0])
    assert "traced_forward" in [x.kernel for x in log.triton]
    values = outputs.detach().cpu()
    assert set(values.unique().tolist()) == {0, 6}
    assert not values[:, 0].equal(values[:, 1])
    torch.testing.assert_close(torch.autograd.grad(outputs.sum(), scale)[0], values.sum() / 3)


@pytest.mark.parametrize("kind", [torch.nn.GRUCell, torch.nn.LSTMCell])
def test_the_operators_that_torchs_cells_call_on_a_gpu(kind):
    """The simulated card replaces the cells' own dispatch, so this calls what `aten/src/ATen/native/RNN.cpp` does."""
    stock, is_lstm = kind(8, 8), kind is torch.nn.LSTMCell
    weight_ih, weight_hh, *biases = (x.detach().cuda() for x in stock.parameters())
    fused = torch.ops.aten._thnn_fused_lstm_cell if is_lstm else torch.ops.aten._thnn_fused_gru_cell

    def cell(x, state):
        return fused(F.linear(x, weight_ih), F.linear(state[0], weight_hh), state[-1], *biases)[:-1]

    x, state = torch.randn(2, 3, 8), tuple(torch.randn(1 + is_lstm, 2, 8))
    with fastmc.use_backend("triton"), device.watching() as log:
        outputs, _ = fastmc.scan(cell, x.cuda(), tuple(y.cuda() for y in state))
    assert "traced_forward" in [x.kernel for x in log.triton]
    with fastmc.use_backend("reference"):
        torch.testing.assert_close(outputs.cpu(), fastmc.scan(stock, x, state if is_lstm else state[0])[0])


def test_a_cell_draws_the_same_numbers_whichever_way_its_trial_ends(clock, monkeypatch, tmp_path):
    x, h, results = torch.ones(2, 5, 16).cuda(), torch.zeros(2, 16).cuda(), []
    for clock.our_cost in 0.5, 1000:
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / str(clock.our_cost)))
        choosing.forget_choices()
        for _ in range(2):
            torch.manual_seed(0)
            with device.watching() as log:
                outputs, _ = fastmc.scan(lambda x, h: torch.dropout(x, 0.5, True) + h, x, h)
        results.append((outputs.cpu(), bool(log.triton)))
    assert [is_ours for _, is_ours in results] == [True, False]
    assert results[0][0].equal(results[1][0])
