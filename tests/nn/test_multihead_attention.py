import inspect
from itertools import product
from unittest import mock

import pytest
import torch

import fastmc
from tests.nn.comparing import assert_close, assert_same_results, assert_trained_fused, results, twins

pytestmark = pytest.mark.filterwarnings("ignore:Support for mismatched", "ignore:The PyTorch API of nested")
PADDING = torch.tensor([[0, 0, 0, 1, 1], [0, 0, 0, 0, 0], [0, 1, 0, 1, 0]]).bool()
LATER = torch.ones(5, 5, dtype=torch.bool).triu(1)


def pair(**options):
    return twins(fastmc.nn.MultiheadAttention, torch.nn.MultiheadAttention, 8, 2, **options)


def additive(mask):
    return torch.randn(mask.shape).masked_fill(mask, -torch.inf)


def test_constructor_and_call_are_torch_s():
    ours, theirs = (inspect.signature(module.forward).parameters.values() for module in pair())
    assert [(p.name, p.default) for p in ours] == [*((p.name, p.default) for p in theirs), ("cache", None)]
    assert inspect.signature(fastmc.nn.MultiheadAttention) == inspect.signature(torch.nn.MultiheadAttention)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_first": True, "bias": False},
        {"kdim": 6, "vdim": 3},
        {"add_bias_kv": True, "add_zero_attn": True},
        {"add_bias_kv": True, "batch_first": True},
    ],
)
def test_every_mix_of_masks_matches_torch(launches, options):
    ours, theirs = pair(**options)
    inputs = [torch.randn(3, length, width) for length, width in ((4, 8), (5, ours.kdim), (5, ours.vdim))]
    inputs = inputs if ours.batch_first else [x.transpose(0, 1) for x in inputs]
    per_head = (torch.rand(6, 4, 5) < 0.3) & (torch.arange(5) > 0)
    paddings, masks = (None, PADDING, additive(PADDING)), (None, LATER[:4], per_head, additive(per_head))
    for padding, mask, (need_weights, average) in product(paddings, masks, ((0, 1), (1, 0), (1, 1))):
        assert_same_results(ours, theirs, *inputs, padding, need_weights, mask, average)
    assert_trained_fused(launches, "masked_attention", 36)


@pytest.mark.op("masked_attention")
@pytest.mark.parametrize("batch_first", [False, True])
def test_shared_and_unbatched_inputs_match_torch(target, batch_first):
    ours, theirs = pair(batch_first=batch_first, device=target.device)
    x, y = torch.randn(2, *((3, 5, 8) if batch_first else (5, 3, 8)), device=target.device)
    padding = PADDING.to(target.device)
    assert_same_results(ours, theirs, x, x, x, padding)
    assert_same_results(ours, theirs, x, y, y, padding)
    x, y = torch.randn(2, 5, 8, device=target.device)
    assert_same_results(ours, theirs, x, x, x, padding[0], average_attn_weights=False)
    assert_same_results(ours, theirs, x, y, y, padding[2], attn_mask=torch.randn(2, 5, 5, device=target.device))


@pytest.mark.parametrize("extra", [False, True])
@pytest.mark.filterwarnings("ignore:fastmc. is_causal")
def test_a_mask_and_is_causal_both_apply(extra):
    ours, theirs = pair(add_zero_attn=extra)
    x, band = torch.randn(5, 3, 8), LATER | LATER.T.tril(-4)
    for padding, need_weights, mask in product(
        (None, PADDING), (False, True), (LATER, LATER.triu(3), band, additive(LATER))
    ):
        args, both = (x, x, x, padding, need_weights), mask if mask.is_floating_point() else mask | LATER
        assert_close(results(ours, *args, mask, is_causal=True), results(theirs, *args, both))
    assert_close(ours(x, x, x, PADDING, is_causal=True), theirs(x, x, x, PADDING, attn_mask=LATER))


def test_padded_memory_reaches_no_output_and_no_gradient():
    module = pair(batch_first=True)[0]
    x, memory = torch.randn(3, 4, 8), torch.randn(3, 5, 8)
    spoiled = memory.masked_fill(PADDING[..., None], torch.nan)
    for padding in (PADDING, additive(PADDING)):
        assert_close(results(module, x, spoiled, spoiled, padding), results(module, x, memory, memory, padding))


def test_query_with_nothing_to_attend_to_gets_the_output_bias():
    module, x = pair()[0], torch.randn(5, 3, 8)
    (output, weights), gradients = results(module, x, x, x, torch.ones(3, 5, dtype=torch.bool))
    assert_close(output, module.out_proj.bias.expand(5, 3, 8))
    assert not weights.any()
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_dropout_applies_in_training_alone():
    ours, theirs = pair(dropout=0.5)
    x = torch.randn(20, 3, 8)
    dropped = ours(x, x, x, average_attn_weights=False)[1]
    whole = theirs.eval()(x, x, x, average_attn_weights=False)[1]
    assert 0.4 < (dropped == 0).float().mean() < 0.6
    assert_close(dropped, torch.where(dropped == 0, 0, 2 * whole))
    assert_same_results(ours.eval(), theirs, x, x, x)


def test_nested_input_goes_to_torch():
    ours, theirs = (module.eval() for module in pair(batch_first=True))
    x = torch.nested.nested_tensor([torch.randn(2, 8), torch.randn(5, 8)])
    with torch.no_grad():
        assert_close(ours(x, x, x)[0].unbind(), theirs(x, x, x)[0].unbind())


def test_autocast_gives_torch_s_dtype():
    ours, theirs = pair(add_bias_kv=True)
    x, padding = torch.randn(5, 3, 8), additive(PADDING)
    with torch.autocast("cpu", torch.bfloat16):
        got, expected = (module(x, x, x, padding, need_weights=False)[0] for module in (ours, theirs))
    torch.testing.assert_close(got, expected, rtol=0, atol=8 * torch.finfo(torch.bfloat16).eps)


def test_compiles_to_one_graph(launches):
    module = pair(batch_first=True)[0]
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (4, 7):
        x, memory = torch.randn(3, length, 8), torch.randn(3, 5, 8)
        assert_same_results(compiled, module, x, memory, memory, PADDING, attn_mask=torch.randn(length, 5))
    assert_trained_fused(launches, "masked_attention", 4)


def test_bad_input_names_its_cause():
    module, x = pair()[0], torch.randn(5, 3, 8)
    for error, message, args, options in [
        (ValueError, "query has shape .* embed_dim 8", (x[..., :7], x, x), {}),
        (ValueError, r"key has shape \(5, 1, 8\)", (x, x[:, :1], x[:, :1]), {}),
        (ValueError, r"value has shape \(4, 3, 8\)", (x, x, x[:4]), {}),
        (TypeError, "key or value is None", (x, None, None), {}),
        (TypeError, "dtype torch.float32, but query needs torch.float64", (x.double(),) * 3, {}),
        (ValueError, r"key_padding_mask has shape \(5, 3\)", (x, x, x, PADDING.T), {}),
        (TypeError, "key_padding_mask has dtype torch.int64", (x, x, x, PADDING.long()), {}),
        (ValueError, r"attn_mask has shape \(3, 5, 5\).*\(6, 5, 5\)", (x, x, x), {"attn_mask": torch.zeros(3, 5, 5)}),
        (TypeError, "cache is a dict", (x, x, x), {"cache": {}}),
    ]:
        with pytest.raises(error, match=message):
            module(*args, **options)


@pytest.mark.op("masked_attention")
@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("sizes", [(1, 1, 8, 2), (9, 1, 24, 3), (3, 7, 20, 4), (2, 33, 256, 8)], ids=str)
@pytest.mark.parametrize("bias", [True, False])
def test_short_inference_is_one_native_call_with_the_same_results(target, batch_first, sizes, bias):
    batch, length, width, heads = sizes
    module = fastmc.nn.MultiheadAttention(width, heads, bias=bias, batch_first=batch_first).eval()
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=width**-0.5)
    x, padding = torch.randn(length, batch, width), torch.rand(length, batch).T < 0.3
    x = x.transpose(0, 1) if batch_first else x
    for options in [
        {"need_weights": False},
        {"key_padding_mask": padding},
        {"key_padding_mask": padding, "is_causal": True, "average_attn_weights": False},
    ]:
        expected = module(x, x, x, **options)
        with torch.no_grad(), mock.patch.object(torch.nn.functional, "linear", None):
            for _ in range(3):  # the third call replays a plan
                assert_close(module(x, x, x, **options), expected)


def test_short_inference_leaves_unusual_calls_to_the_checks():
    module, x = fastmc.nn.MultiheadAttention(8, 2).eval(), torch.randn(3, 2, 8)
    bias = torch.randn(2, 3)
    expected = module(x, x, x, bias)
    with torch.no_grad():
        assert_close(module(x, x, x, bias), expected)
        with torch.autocast("cpu", torch.bfloat16):
            assert module(x, x, x)[0].dtype == torch.bfloat16
        with pytest.raises(ValueError, match="key_padding_mask has shape"):
            module(x, x, x, torch.zeros(3, 2, dtype=torch.bool))
        with pytest.raises(ValueError, match="embed_dim 8"):
            module(*[x[..., :6]] * 3)
