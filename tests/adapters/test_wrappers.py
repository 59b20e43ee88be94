"""Subclasses that wrap `super().forward`, and layers whose weights are replaced between calls."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize

import fastmc
from tests.adapters import weight_drop
from tests.adapters.patching import patched_copy, reason_for_leaving
from tests.nn.comparing import assert_same_results, assert_trained_fused


class Scaled(nn.LSTM):
    def forward(self, x, scale):
        return super().forward(x)[0] * scale


class SelfAttention(nn.MultiheadAttention):
    def forward(self, x):
        return self.attend(x) + x

    def attend(self, x):
        return super().forward(x, x, x, need_weights=False)[0]


class DropsItsOutput(nn.GRU):
    def forward(self, x):
        return F.dropout(super().forward(x)[0], 0.5, self.training)


@pytest.mark.parametrize(
    ("stock", "args", "op"),
    [
        (Scaled(4, 6), (3.0,), "recurrent"),
        (SelfAttention(4, 2), (), "masked_attention"),
        (DropsItsOutput(4, 6, batch_first=True).eval(), (), "recurrent"),
    ],
)
def test_wrapper_reaches_the_kernels_also_after_pickling(launches, stock, args, op):
    fused = pickle.loads(pickle.dumps(patched_copy(stock)))
    assert_same_results(fused, stock, torch.randn(5, 2, 4), *args)
    assert_trained_fused(launches, op)
    fastmc.unpatch(fused)
    assert type(fused) is type(stock)


def test_an_encoder_layer_hands_a_wrapper_the_float_mask_that_torch_would():
    class Biased(nn.MultiheadAttention):
        def forward(self, *inputs, attn_mask, **options):
            return super().forward(*inputs, attn_mask=attn_mask + torch.eye(5), **options)

    stock = nn.TransformerEncoderLayer(4, 2, 8, 0.0)
    stock.self_attn = Biased(4, 2)
    assert_same_results(patched_copy(stock), stock, torch.randn(5, 2, 4), torch.ones(5, 5, dtype=torch.bool).triu(1))


class NamesTheBase(nn.GRU):
    def forward(self, x):
        return nn.GRU.forward(self, x)


class Views(nn.GRU):
    def forward(self, x):
        return super().forward(x.view(3, -1, 4))[0].transpose(0, 1).view(-1)


class DropsInTheList(nn.GRU):
    def forward(self, x):
        self._flat_weights[1] = F.dropout(self.weight_hh_l0, 0.5, self.training)
        return super().forward(x)


class DropsInTheListWithItsOwnCall(DropsInTheList):
    def forward(self, x, first, second):
        return super().forward(x)


class TakesOurName(nn.GRU):
    def _run(self):
        pass


@pytest.mark.parametrize(
    ("cls", "reason"),
    [
        (NamesTheBase, "does not call super().forward"),
        (TakesOurName, "its own _run"),
    ],
)
def test_subclass_that_the_swap_would_miss_or_break_is_left_alone(cls, reason):
    assert reason in reason_for_leaving(cls(4, 6, batch_first=True))


@pytest.mark.parametrize(("cls", "args"), [(Views, ()), (DropsInTheList, ()), (DropsInTheListWithItsOwnCall, (1, 2))])
def test_subclass_may_rely_on_torch_s_strides_and_list_of_weights(launches, cls, args):
    stock = cls(4, 6, batch_first=True)
    assert_same_results(patched_copy(stock), stock, torch.randn(3, 5, 4), *args)
    assert_trained_fused(launches, "recurrent")


@pytest.mark.parametrize("form", weight_drop.FORMS)
@pytest.mark.parametrize("used", [False, True])
def test_weight_dropout_gives_the_same_masks_and_gradients(launches, form, used):
    def call(model, x):
        with parametrize.cached():  # without it, torch draws a parametrization's mask several times
            return model(x)[0]

    def built():
        torch.manual_seed(0)
        model = form()
        if used:
            model(x)
        return model

    x = torch.randn(5, 2, 4)
    stock, fused = built(), built()
    assert len(fastmc.patch(fused).swapped) == 1
    for training in (True, True, False):
        assert_same_results(fused.train(training), stock.train(training), x, call=call)
    assert_trained_fused(launches, "recurrent", 3)
    fastmc.unpatch(fused)
    assert_same_results(fused, stock, x, call=call)
    assert_trained_fused(launches, "recurrent", 3)


def test_forward_kept_in_an_attribute_follows_the_class(launches):
    layer, x = nn.GRU(4, 6), torch.randn(5, 2, 4)
    layer.old_forward, layer.forward = layer.forward, lambda x: layer.old_forward(2 * x)
    expected = layer(x)
    for step in (fastmc.patch, fastmc.unpatch):
        step(layer)
        torch.testing.assert_close(layer(x), expected)
        assert launches["recurrent", "forward"] == 1


def test_closure_that_came_after_the_swap_follows_unpatch(launches):
    stock = nn.LSTM(4, 6)
    fused = weight_drop.with_closure(patched_copy(stock))
    fastmc.unpatch(fused)
    assert_same_results(fused, weight_drop.with_closure(copy.deepcopy(stock)), torch.randn(5, 2, 4))
    assert not launches
