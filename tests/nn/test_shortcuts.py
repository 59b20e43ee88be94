"""A repeated call of a frozen recurrent module or cell is one native call, unless anything has changed."""

import copy
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.flop_counter import FlopCounterMode

import fastmc

KINDS = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNCell"]
each_module = pytest.mark.parametrize("kind", [getattr(home, x) for home in (nn, fastmc.nn) for x in KINDS])


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def arguments(model, batch=3):
    leading = (batch,) if isinstance(model, nn.RNNCellBase) else (1, batch)
    state = torch.randn(2, *leading, 20).unbind()
    return torch.randn(*leading, 12), state if "LSTM" in type(model).__name__ else state[0]


def warmed(kind):
    """A model, its frozen copy, and the arguments of a call for which the copy has a shortcut."""
    model = kind(12, 20).eval()
    frozen, args = fastmc.freeze(model), arguments(model)
    for _ in range(3):
        frozen(*args)
    assert takes_the_shortcut(frozen, *args)
    return model, frozen, args


def takes_the_shortcut(module, *args):
    """Whether the call reaches none of the runtime's Python code."""
    files = set()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        module(*args)
    finally:
        sys.setprofile(None)
    return not any("/fastmc/runtime/" in x for x in files)


@each_module
def test_it_gives_new_tensors_with_the_same_bits_and_strides(kind):
    model, frozen, _ = warmed(kind)
    calls = [arguments(model), arguments(model, 5), arguments(model)[:1]]
    first = [copy.deepcopy(frozen)(*args) for args in calls]
    for _ in range(3):
        later = [frozen(*args) for args in calls]
    assert all(takes_the_shortcut(frozen, *args) for args in calls)
    frozen(*arguments(model))
    torch.testing.assert_close(later, first, rtol=0, atol=0, check_stride=True)
    torch.testing.assert_close(later, [model(*args) for args in calls])
    assert tree_map(type, later) == tree_map(type, first)


def test_one_tensor_may_be_both_states():
    model, frozen, (x, (h, c)) = warmed(nn.LSTM)
    frozen = copy.deepcopy(frozen)
    for _ in range(3):
        frozen(x, (h, h))
    torch.testing.assert_close(frozen(x, (h, c)), model(x, (h, c)))


class Doubled(nn.Module):
    def forward(self, x):
        return 2 * x


CHANGES = {
    "new weights": lambda m, bias: m.load_state_dict({k: v.flip(0) for k, v in m.state_dict().items()}),
    "in place": lambda m, bias: getattr(m, bias).add_(1),
    "new data": lambda m, bias: setattr(getattr(m, bias), "data", torch.linspace(0, 1, 2 * len(getattr(m, bias)))[::2]),
    "new parameter": lambda m, bias: setattr(m, bias, nn.Parameter(getattr(m, bias) + 1, requires_grad=False)),
    "pruned": lambda m, bias: prune.l1_unstructured(m, bias, 0.5),
    "parametrized": lambda m, bias: parametrize.register_parametrization(m, bias, Doubled()),
}


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRUCell, fastmc.nn.GRU])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_weight_is_seen_at_once_and_later(kind, change):
    model, frozen, args = warmed(kind)
    for module in model, frozen:
        CHANGES[change](module, "bias_ih" if kind is nn.GRUCell else "bias_ih_l0")
    for _ in range(4):
        torch.testing.assert_close(frozen(*args), model(*args))
        for module in model, frozen:
            [x.mul_(1.5) for x in module.parameters() if x.dim() == 1]


def test_a_weight_written_into_torch_s_own_list_is_seen():
    model, frozen, args = warmed(nn.GRU)
    model._flat_weights[2] = frozen._flat_weights[2] = torch.ones(60)
    torch.testing.assert_close(frozen(*args), model(*args))


def test_replaced_code_runs_even_after_calls_that_could_not_run_it(monkeypatch):
    model, frozen, args = warmed(nn.GRU)
    monkeypatch.setattr(nn.GRU, "permute_hidden", lambda self, hx, _: -hx)
    for _ in range(3):
        frozen(*args, mask=None)
    torch.testing.assert_close(frozen(*args), model(*args))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.LSTMCell])
def test_modes_are_obeyed(kind):
    model, frozen, args = warmed(kind)
    with torch.autocast("cpu"):
        assert [x.dtype for x in tree_leaves(frozen(*args))] == [x.dtype for x in tree_leaves(model(*args))]
    with fastmc.use_backend("reference"):
        assert not takes_the_shortcut(frozen, *args)
    with FlopCounterMode(display=False) as counter:
        frozen(*args)
    assert counter.get_total_flops() > 0
    with torch.profiler.profile() as profile:
        frozen(*args)
    assert any(x.name.startswith("fastmc::") for x in profile.events())
    x = args[0].clone().requires_grad_()
    for _ in range(3):
        frozen(x, args[1])
    with torch.enable_grad(), pytest.raises(RuntimeError, match="frozen"):
        tree_leaves(frozen(x, args[1]))[0].sum().backward()


def test_bad_arguments_still_get_their_errors():
    _, frozen, (x, (h, c)) = warmed(nn.LSTM)
    with pytest.raises(ValueError, match="input_size 12"):
        frozen(x[..., :5], (h, c))
    with pytest.raises(TypeError, match="pair"):
        frozen(x, h)
    frozen.bias_ih_l0.data = torch.zeros(3)
    with pytest.raises(ValueError, match="bias_ih_l0"):
        frozen(x, (h, c))
