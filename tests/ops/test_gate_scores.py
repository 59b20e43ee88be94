"""The gate scores, alone and inside `nn.EpisodicMemory`."""

import pytest
import torch

from fastmc.nn import EpisodicMemory
from tests.ops.checking import agrees, each_dtype, holes, on
from tests.ops.examples import example, score_gates

pytestmark = pytest.mark.op("gate_scores")
each_variant = pytest.mark.parametrize("variant", ["dmn", "dmn+"])


@each_dtype
@pytest.mark.parametrize("original", [True, False], ids=["dmn", "dmn+"])
@pytest.mark.parametrize("sizes", [(5, 70, 0, 80), (2, 5, 0, 300)], ids=str)
def test_several_tiles(target, dtype, original, sizes):
    _, args, options = example("gate_scores", *sizes)
    agrees(target, score_gates, *(args if original else args[:7]), **options, dtype=dtype)


def test_float32_everything_beside_half_facts(target):
    _, args, options = example("gate_scores")
    agrees(target, score_gates, *args, **options, dtype=torch.bfloat16, wide=args[1:])


def test_fact_equal_to_the_question_has_no_distance_gradient(target):
    _, args, _ = example("gate_scores")
    args[0][:, 0], args[0][:, 1] = args[1], args[2]
    agrees(target, score_gates, *args)


@each_variant
def test_episodic_memory(target, variant):
    module = EpisodicMemory(20, 2, variant)

    def run(parameters, facts, question, mask):
        memories, logits = torch.func.functional_call(
            module, parameters, (facts, question, mask), {"return_memories": True}
        )
        return memories, logits.masked_fill(~mask[:, None], 0)

    agrees(target, run, dict(module.named_parameters()), torch.randn(4, 6, 20), torch.randn(4, 20), holes(4, 6))
    assert target.launches["gated_gru", "backward"] == target.launches["gate_scores", "backward"] == 2


@each_variant
def test_first_pass_scores_equal_the_layers_on_the_concatenated_features(target, variant):
    module = EpisodicMemory(10, 1, variant, device=target.device)
    facts, question, mask = on(target, torch.randn(3, 5, 10), torch.randn(3, 10), holes(3, 5))
    asked = question[:, None].expand_as(facts)
    features = [facts * asked] * 2 + [(facts - asked).abs()] * 2
    if variant == "dmn":
        features = [facts, asked, asked, *features, *[(facts @ module.bilinear * asked).sum(2, keepdim=True)] * 2]
    expected = module.gate_out(module.gate_hidden(torch.cat(features, 2)).tanh()).squeeze(2).masked_fill(~mask, -1e4)
    torch.testing.assert_close(module(facts, question, mask)[1][:, 0], expected)


@each_variant
def test_episodic_memory_under_autocast(target, variant):
    module = EpisodicMemory(16, 2, variant, device=target.device)
    facts, question = on(target, torch.randn(3, 4, 16), torch.randn(3, 16))
    with torch.autocast(target.device, torch.bfloat16):
        got = module(facts, question)
    assert [y.dtype for y in got] == [torch.bfloat16] * 2
    torch.testing.assert_close(got, module(facts, question), check_dtype=False, rtol=0, atol=0.05)
    got[0].sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in module.parameters())
