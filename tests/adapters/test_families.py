"""Each outside family gives the same numbers after `patch`."""

import copy
import inspect
import pickle
from functools import partial

import pytest
import torch
from torch.nn.utils import prune
from torch.nn.utils.rnn import pack_padded_sequence

import fastmc
from tests.adapters import look_alikes as outside
from tests.adapters.patching import patched_copy
from tests.nn.comparing import assert_close, assert_same_results, assert_trained_fused, results

FAMILIES = [
    (outside.LinearMatrixAttention, "AllenNLP", "trilinear_similarity"),
    (outside.BiDAFAttention, "CS224n", "bi_attention"),
    (outside.QANetAttention, "QANet", "bi_attention"),
    (outside.VSLNetAttention, "VSLNet", "bi_attention"),
    (outside.AttentionGRU, "DMN+", "gated_gru"),
    (outside.DynamicRNN, "RecBole DynamicRNN (AUGRU)", "gated_gru"),
    (partial(outside.DynamicRNN, "AGRU", bias=False), "RecBole DynamicRNN (AGRU)", "gated_gru"),
    (outside.DynamicGRU, "FuxiCTR DynamicGRU (AUGRU)", "gated_gru"),
    (partial(outside.DynamicGRU, "AGRU", bias=False), "FuxiCTR DynamicGRU (AGRU)", "gated_gru"),
]
each_family = pytest.mark.parametrize(("make", "family", "op"), FAMILIES, ids=[row[1] for row in FAMILIES])


@each_family
def test_same_outputs_and_gradients_in_both_modes(launches, make, family, op):
    stock = make()
    fused = copy.deepcopy(stock)
    assert family in fastmc.patch(fused).swapped[""]
    for training in (True, False):
        assert_same_results(fused.train(training), stock.train(training), *stock.example())
    assert_trained_fused(launches, op, 2)


@each_family
def test_keeps_its_signature_and_survives_copy_and_pickle(launches, make, family, op):
    stock = make()
    fused, args = patched_copy(stock), stock.example()
    signature = inspect.signature(stock.forward)
    assert inspect.signature(fused.forward) == signature
    assert isinstance(fused, type(stock))
    by_name = signature.bind(*args).arguments
    for twin in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert_close(results(twin, **by_name), results(stock, *args))
    assert_trained_fused(launches, op, 2)


@each_family
def test_autocast_keeps_the_original_dtypes(launches, make, family, op):
    stock = make().eval()
    fused, args = patched_copy(stock), stock.example()
    with torch.autocast("cpu", torch.bfloat16):
        got, expected = fused(*args), stock(*args)
    torch.testing.assert_close(got, expected, rtol=0.05, atol=0.05)
    assert launches[op, "forward"] == 1


@pytest.mark.parametrize(("make", "op"), [(row[0], row[2]) for row in FAMILIES[:5]])
def test_families_without_packing_compile_to_one_graph(launches, make, op):
    torch.compiler.reset()
    stock = make().eval()
    compiled = torch.compile(patched_copy(stock), fullgraph=True, backend="aot_eager")
    assert_same_results(compiled, stock, *stock.example())
    assert_trained_fused(launches, op, int(op != "bi_attention"))  # A graph cannot look for an empty sample.


def test_cancelling_bias_gets_a_zero_gradient():
    module = patched_copy(outside.BiDAFAttention())
    module(*module.example()).sum().backward()
    assert module.bias.grad.tolist() == [0]


@pytest.mark.parametrize("position", [2, 3])
def test_wholly_masked_sample_keeps_the_original_s_numbers(position):
    stock = outside.BiDAFAttention()
    args = stock.example()
    args[position][1] = False
    assert_same_results(patched_copy(stock), stock, *args)


def test_call_that_is_not_covered_runs_the_original_code(launches):
    stock = outside.DynamicGRU()
    in_order = [pack_padded_sequence(torch.rand(3, 2, *width), [3, 2]) for width in ((outside.WIDTH,), ())]
    assert_same_results(patched_copy(stock), stock, *in_order)
    fused = patched_copy(outside.DynamicRNN())
    with pytest.raises(NotImplementedError, match="pack the input"):
        fused(torch.randn(4, 7, outside.WIDTH), torch.rand(4, 7))
    with pytest.raises(TypeError, match="unexpected keyword argument 'h0'"):
        fused(*fused.example()[:2], h0=None)
    assert not launches


def test_pruning_a_cell_after_the_swap_still_takes_effect():
    stock = outside.AttentionGRU()
    fused = patched_copy(stock)
    for module in (fused, stock):
        prune.l1_unstructured(module.AGRUCell.W, "weight", 0.5)
        module.AGRUCell.W.weight_orig.detach().mul_(2)
    assert_same_results(fused, stock, *stock.example())


def test_rechub_states_carry_on_through_padding(launches):
    stock = pytest.importorskip("torch_rechub.models.ranking.dien").AUGRU(6)
    fused, x, item = patched_copy(stock), torch.randn(3, 5, 6), torch.randn(3, 6)
    mask = torch.tensor([[0, 0, 1, 1, 1], [1, 0, 1, 0, 0], [1, 1, 1, 1, 1]]).bool()
    assert_same_results(fused, stock, x, item)
    assert_same_results(fused, stock, x, item, mask=mask)
    assert_trained_fused(launches, "gated_gru", 2)
    mask[1] = False  # the original cannot differentiate this one
    assert_close(fused(x, item, mask), stock(x, item, mask))
