import pytest
import torch

import fastmc
from tests.nn.comparing import assert_close, assert_trained_fused, randomised, results


@pytest.mark.parametrize("bias", [False, True])
def test_is_a_linear_layer_over_the_three_features(launches, bias):
    def concatenated(module, context, query):
        c, q = torch.broadcast_tensors(context[:, :, None], query[:, None])
        return torch.nn.functional.linear(torch.cat([c, q, c * q], 3), module.weight[None], module.bias).squeeze(3)

    module = randomised(fastmc.nn.TrilinearSimilarity(5, bias))
    inputs = torch.randn(3, 6, 5), torch.randn(3, 4, 5)
    assert_close(results(module, *inputs), results(module, *inputs, call=concatenated))
    assert_trained_fused(launches, "trilinear_similarity")
    assert list(module.state_dict()) == ["weight", "bias"][: 1 + bias]


def test_starts_with_glorot_weights_and_no_offset():
    module = fastmc.nn.TrilinearSimilarity(100, dtype=torch.float64)
    assert 0.9 < module.weight.abs().max() / (6 / 301) ** 0.5 <= 1
    assert_close(module.bias.detach(), torch.zeros(1, dtype=torch.float64))


def test_width_must_be_positive():
    with pytest.raises(ValueError, match="width is 0"):
        fastmc.nn.TrilinearSimilarity(0)
