"""DeepCTR-Torch's own layers, with the options and inputs that its DIEN does not reach by default."""

import pytest
import torch

import fastmc
from bench import dien
from tests.adapters.patching import needs, patched_copy
from tests.nn.comparing import assert_close, assert_same_results, assert_trained_fused, randomised

LENGTHS = torch.tensor([3, 0, 7, 1, 5])


@pytest.fixture
def layers():
    needs("deepctr_torch")
    return dien.import_deepctr().models.dien


@pytest.mark.parametrize("use_neg", [False, True])
@pytest.mark.parametrize("lengths", [LENGTHS, LENGTHS.clamp(min=2), LENGTHS.clamp(max=1)])
def test_extractor(launches, layers, use_neg, lengths):
    def call(module, keys, negatives):
        states, loss = module(keys, lengths, neg_keys=negatives)
        return states, loss + 0 * states.sum()  # a constant loss has no graph

    stock = randomised(layers.InterestExtractor(6, use_neg))
    assert_same_results(patched_copy(stock), stock, *torch.randn(2, 5, 8, 6), call=call)
    assert_trained_fused(launches, "recurrent")


@pytest.mark.parametrize("gru_type", ["AUGRU", "AGRU", "AIGRU", "GRU"])
@pytest.mark.parametrize(("activation", "normalise"), [("relu", False), ("dice", True)])
def test_evolving_layer(launches, layers, gru_type, activation, normalise):
    options = {"att_hidden_size": (8, 4), "att_activation": activation, "att_weight_normalization": normalise}
    stock = randomised(layers.InterestEvolving(6, gru_type, **options))
    fused = patched_copy(stock)
    assert_same_results(fused, stock, torch.randn(5, 6), torch.randn(4, 8, 6), LENGTHS)
    assert_close(fused.state_dict(), stock.state_dict())
    assert_trained_fused(launches, "gated_gru" if gru_type in ("AUGRU", "AGRU") else "recurrent")


def test_dice_converted_to_sync_batch_norm_still_counts_the_padding(layers):
    stock = randomised(layers.InterestEvolving(6, "AUGRU", att_hidden_size=(8, 4), att_activation="dice"))
    fused, stock = map(torch.nn.SyncBatchNorm.convert_sync_batchnorm, (patched_copy(stock), stock))
    assert_same_results(fused, stock, torch.randn(5, 6), torch.randn(4, 8, 6), LENGTHS)
    assert_close(fused.state_dict(), stock.state_dict())


def test_batch_without_any_history_gets_the_original_s_result(layers):
    stock, keys = layers.InterestExtractor(6), torch.randn(5, 8, 6)
    assert_close(patched_copy(stock)(keys, 0 * LENGTHS), stock(keys, 0 * LENGTHS))


@pytest.mark.parametrize("gru_type", ["AUGRU", "AGRU"])
def test_hook_on_the_recurrence_still_sees_packed_input(launches, layers, gru_type):
    stock, seen = randomised(layers.InterestEvolving(6, gru_type)), []
    fused = patched_copy(stock)
    fused.interest_evolution.register_forward_pre_hook(lambda _, args: seen.append(type(args[0])))
    assert_same_results(fused, stock, torch.randn(5, 6), torch.randn(4, 8, 6), LENGTHS)
    assert seen == [torch.nn.utils.rnn.PackedSequence]
    assert_trained_fused(launches, "gated_gru")


def test_edited_cell_keeps_the_layer_around_it_unswapped(layers):
    module = layers.InterestEvolving(6, "AUGRU")

    class Halved(type(module.interest_evolution.rnn)):
        def forward(self, inputs, hx, att_score):
            return super().forward(inputs, hx, att_score / 2)

    module.interest_evolution.rnn = Halved(6, 6)
    report = fastmc.patch(module)
    assert not report.swapped
    assert report.left[""] == "its interest_evolution is not fused"
    assert "outputs differ" in report.left["interest_evolution"]


def test_auxiliary_network_with_batch_statistics_is_left_alone(layers):
    module = layers.InterestExtractor(6, use_neg=True)
    module.auxiliary_net = layers.DNN(12, [8, 1], "sigmoid", use_bn=True)
    report = fastmc.patch(module)
    assert list(report.swapped) == ["gru"]
    assert "in training mode" in report.left[""]
