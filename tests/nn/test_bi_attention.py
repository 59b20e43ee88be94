import pytest
import torch
import torch.nn.functional as F

import fastmc
from tests.nn.comparing import assert_close, assert_trained_fused, results
from tests.ops.checking import holes


@pytest.mark.parametrize("mode", ["max", "coattention"])
@pytest.mark.parametrize("training", [False, True])
def test_is_the_op_with_dropout_on_the_scores_in_training(launches, mode, training):
    def spelled_out(module, context, query, *masks):
        dropped = {"score_context": F.dropout(context, 0.4, training), "score_query": F.dropout(query, 0.4, training)}
        with fastmc.use_backend("reference"):
            options = {"mode": mode, "zero_padding": True, "need_weights": True}
            return fastmc.bi_attention(context, query, module.weight, *masks, **dropped, **options)

    module = fastmc.nn.BiAttention(5, mode=mode, dropout=0.4, zero_padding=True).train(training)
    inputs = torch.randn(3, 6, 5), torch.randn(3, 4, 5), holes(3, 6), torch.tensor([4, 2, 3])
    assert_close(results(module, *inputs, need_weights=True), results(module, *inputs, call=spelled_out))
    assert_trained_fused(launches, "bi_attention")
    assert {name: x.shape for name, x in module.state_dict().items()} == {"weight": (15,)}


@pytest.mark.parametrize("options", [{"mode": "sum"}, {"dropout": 1.5}])
def test_bad_option_is_named(options):
    with pytest.raises(ValueError, match=f"BiAttention: {next(iter(options))} is"):
        fastmc.nn.BiAttention(5, **options)
