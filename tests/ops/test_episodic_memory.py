"""The episodic memory: as one op, and as `nn.EpisodicMemory`."""

import pytest
import torch

from fastmc.nn import EpisodicMemory
from tests.ops.checking import agrees, each_dtype, holes, on, on_hardware
from tests.ops.examples import memory_weights, remember

pytestmark = pytest.mark.op("episodic_memory")
each_variant = pytest.mark.parametrize("variant", ["dmn", "dmn+"])


@each_dtype
@each_variant
@pytest.mark.parametrize(
    "sizes", [(1, 3, 16), (3, 0, 8), (0, 3, 8), *on_hardware((5, 70, 80), (2, 5, 300), (70, 6, 25))], ids=str
)
def test_any_size(target, dtype, variant, sizes):
    batch, length, size = sizes
    args = torch.randn(batch, length, size), torch.randn(batch, size), *memory_weights(size, variant, 3)
    agrees(target, remember, *args, mask=holes(batch, length), passes=3, dtype=dtype)


@pytest.mark.parametrize(("variant", "dtype"), [("dmn", torch.float32), ("dmn+", torch.bfloat16)], ids=str)
@pytest.mark.parametrize("sizes", [(2, 35, 80), (2, 3, 140)], ids=str)
def test_several_tiles_of_facts_or_units(target, dtype, variant, sizes):
    batch, length, size = sizes
    args = torch.randn(batch, length, size), torch.randn(batch, size), *memory_weights(size, variant, 2)
    agrees(target, remember, *args, mask=holes(3, length)[1:], passes=2, dtype=dtype)


@each_variant
def test_float32_everything_beside_half_facts(target, variant):
    rest = torch.randn(3, 12), *memory_weights(12, variant)
    agrees(target, remember, torch.randn(3, 7, 12), *rest, dtype=torch.bfloat16, wide=rest)


@each_variant
def test_fact_equal_to_the_question_has_no_distance_gradient(target, variant):
    facts = torch.randn(3, 7, 12)
    agrees(target, remember, facts, facts[:, 2].clone(), *memory_weights(12, variant))


@each_variant
@pytest.mark.parametrize("output", [0, 1], ids=["memories", "logits"])
def test_either_output_alone_can_have_a_gradient(target, variant, output):
    args = torch.randn(3, 7, 12), torch.randn(3, 12), *memory_weights(12, variant)
    agrees(target, lambda *args: remember(*args)[output], *args)


@each_variant
def test_nan_in_a_fact_reaches_its_own_memory_alone(target, variant):
    facts, question = on(target, torch.randn(3, 4, 16), torch.randn(3, 16))
    facts[1, 2, 5] = torch.nan
    memory, _ = EpisodicMemory(16, 2, variant, device=target.device)(facts, question)
    assert memory.isnan().any(1).tolist() == [False, True, False]


@pytest.mark.once
@each_variant
def test_module_compiles_whole(target, variant):
    module = EpisodicMemory(8, 2, variant, device=target.device)
    args = on(target, torch.randn(3, 4, 8), torch.randn(3, 8), torch.tensor([4, 0, 2]))
    torch.compiler.reset()
    got = torch.compile(module, fullgraph=True, backend="aot_eager")(*args)
    assert target.launches["episodic_memory", "forward"], "the compiled call fell back to the reference"
    torch.testing.assert_close(got, module(*args))


def test_parametrized_layer_is_read_through_its_parametrization(target):
    module = EpisodicMemory(8, 2, device=target.device)
    args = on(target, torch.randn(3, 4, 8), torch.randn(3, 8))
    expected = module(*args)
    torch.nn.utils.parametrizations.weight_norm(module.gate_hidden)
    got = module(*args)
    torch.testing.assert_close(got, expected)
    got[0].sum().backward()
    assert all(parameter.grad.any() for parameter in module.gate_hidden.parameters())


@each_variant
def test_module(target, variant):
    module = EpisodicMemory(20, 2, variant)

    def run(parameters, facts, question, mask):
        memories, logits = torch.func.functional_call(
            module, parameters, (facts, question, mask), {"return_memories": True}
        )
        return memories, logits.masked_fill(~mask[:, None], 0)

    agrees(target, run, dict(module.named_parameters()), torch.randn(4, 6, 20), torch.randn(4, 20), holes(4, 6))
    launches = {name: count for (name, way), count in target.launches.items() if way == "backward"}
    assert launches == {"episodic_memory": 1}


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
def test_module_under_autocast(target, variant):
    module = EpisodicMemory(16, 2, variant, device=target.device)
    facts, question = on(target, torch.randn(3, 4, 16), torch.randn(3, 16))
    with torch.autocast(target.device, torch.bfloat16):
        got = module(facts, question)
    assert target.launches["episodic_memory", "forward"], "the call under autocast fell back to the reference"
    assert [y.dtype for y in got] == [torch.bfloat16] * 2
    torch.testing.assert_close(got, module(facts, question), check_dtype=False, rtol=0, atol=0.05)
    got[0].sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in module.parameters())
