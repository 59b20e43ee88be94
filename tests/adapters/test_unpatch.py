"""After `unpatch`, a model is as if it had never been patched."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import fastmc
from tests.adapters.patching import patched_copy
from tests.adapters.test_patch import Reader

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning")


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.layer = nn.LSTM(4, 8), nn.TransformerEncoderLayer(8, 2, 16)

    def forward(self, x):
        return self.layer(self.rnn(x)[0])


def layout(model):
    return [(name, type(module), list(vars(module))) for name, module in model.named_modules()]


@pytest.mark.parametrize("through", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_every_class_comes_back(through):
    stock = nn.ModuleList([Reader(), nn.Transformer(8, 2, 1, 1, 8, batch_first=True)])
    model = patched_copy(stock)
    assert fastmc.patch(model, skip_padding=True).swapped
    model = through(model)
    parameters = list(map(id, model.parameters()))
    fastmc.unpatch(model)
    assert layout(model) == layout(copy.deepcopy(stock))
    assert list(map(id, model.parameters())) == parameters
    assert b"fastmc" not in pickle.dumps(model)


@pytest.mark.parametrize(
    "tool", [torch.jit.script, torch.fx.symbolic_trace, lambda x: torch.ao.quantization.quantize_dynamic(x, {nn.LSTM})]
)
def test_torch_s_tools_see_a_stock_model(tool):
    stock, x = Tagger().eval(), torch.randn(5, 2, 4)
    model = patched_copy(stock)
    model(x)
    fastmc.unpatch(model)
    assert tool(model)(x).equal(tool(stock)(x))


def test_layers_built_as_ours_stay():
    model = nn.ModuleList([fastmc.nn.GRU(4, 4), fastmc.nn.LSTM(4, 4), fastmc.nn.MultiheadAttention(4, 2)])
    before = layout(model)
    assert not fastmc.patch(model).swapped
    fastmc.unpatch(model)
    assert layout(model) == before


@pytest.mark.parametrize("patch_first", [False, True])
def test_parametrizations_stay_and_can_be_removed(launches, patch_first):
    model, x = nn.GRU(4, 6), torch.randn(5, 2, 4)
    expected = model(x)
    for step in (fastmc.patch, lambda x: parametrizations.weight_norm(x, "weight_hh_l0"))[:: 1 if patch_first else -1]:
        step(model)
    twin = copy.deepcopy(model)  # which shares the class that torch made
    fastmc.unpatch(model)
    torch.testing.assert_close(model(x), expected)
    assert not launches
    assert type(parametrize.remove_parametrizations(model, "weight_hh_l0")) is nn.GRU
    torch.testing.assert_close(twin(x), expected)
    assert launches["recurrent", "forward"] == 1


def test_needs_a_module():
    with pytest.raises(TypeError, match="unpatch: model is a dict"):
        fastmc.unpatch({})
