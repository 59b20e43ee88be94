"""A patched encoder gives the same result with and without gradients, even where torch's fast path would not."""

import copy
import pickle

import pytest
import torch
from torch import nn

from tests.adapters.patching import patched_copy
from tests.nn.comparing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested", "ignore:Support for mismatched")
FUTURE = torch.ones(6, 6, dtype=torch.bool).triu(1)
TRAILING = torch.arange(6) >= torch.tensor([[6], [4]])
LEADING = TRAILING.flip(1)


def additive(mask, hidden=-torch.inf):
    return torch.zeros(mask.shape).masked_fill(mask, hidden)


BIAS, KEY_BIAS = torch.linspace(-2, 2, 36).view(6, 6).sin(), additive(TRAILING) + torch.linspace(0, 1, 6)
# Each case holds the mask, the padding mask and is_causal, and then the mask with which stock torch gives the same
# result when gradients are on.
CASES = {
    "is_causal alone": (None, None, True, FUTURE),
    "is_causal and padding": (None, TRAILING, True, FUTURE),
    "a causal mask and leading padding": (FUTURE, LEADING, False, FUTURE),
    "a band beside is_causal": (FUTURE | FUTURE.T.tril(-2), None, True, FUTURE | FUTURE.T.tril(-2)),
    "a float bias": (BIAS, None, False, BIAS),
    "a float bias on the keys": (None, KEY_BIAS, False, None),
    "float padding": (None, additive(TRAILING, -1e9), False, None),
    "padding": (None, TRAILING, False, None),
    "nothing": (None, None, False, None),
}


class Wrapped(nn.TransformerEncoderLayer):
    def forward(self, src, src_mask=None, src_key_padding_mask=None, is_causal=False):
        assert src_mask is None or src_mask.is_floating_point()  # as torch's stack hands it over
        return super().forward(src, src_mask, src_key_padding_mask, is_causal) * 0.5


def layer(kind=nn.TransformerEncoderLayer, **options):
    return kind(8, 2, 16, 0.0, batch_first=True, **options)


MODELS = {
    "layer": layer,
    "norm-first layer": lambda: layer(norm_first=True),
    "stack": lambda: nn.TransformerEncoder(layer(), 2, nn.LayerNorm(8)),
    "stack of subclasses": lambda: nn.TransformerEncoder(layer(Wrapped), 2),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("model", MODELS)
def test_inference_gives_what_training_does(model, case):
    stock, x = MODELS[model]().eval(), torch.randn(2, 6, 8)
    mask, padding, is_causal, stock_mask = CASES[case]
    kept = torch.ones(2, 6, dtype=torch.bool) if padding is None else padding.float() > -1e4
    kept = ~padding if padding is not None and padding.dtype == torch.bool else kept
    ours, expected = patched_copy(stock), stock(x, stock_mask, padding, False)[kept]
    assert_close(ours(x, mask, padding, is_causal)[kept], expected)
    with torch.no_grad():
        assert_close(ours(x, mask, padding, is_causal)[kept], expected)


@pytest.mark.parametrize("padding", [TRAILING, additive(TRAILING), additive(TRAILING, -1e9)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_inference_keeps_torch_s_zeros_in_the_padding(padding, is_causal):
    encoder = patched_copy(nn.TransformerEncoder(layer(), 2).eval())
    with torch.no_grad():
        output = encoder(torch.randn(2, 6, 8), None, padding, is_causal)
    assert not output[TRAILING].any()
    assert output[~TRAILING].all()


def test_an_overridden_attention_block_gets_float_masks():
    class Biased(nn.TransformerEncoderLayer):
        def _sa_block(self, x, attn_mask, key_padding_mask, is_causal=False):
            return super()._sa_block(x, attn_mask + BIAS, key_padding_mask)

    stock, x = layer(Biased), torch.randn(2, 6, 8)
    assert_close(patched_copy(stock)(x, FUTURE), stock(x, FUTURE))


def test_a_patched_encoder_pickles_and_compiles():
    encoder, x = patched_copy(MODELS["stack"]().eval()), torch.randn(2, 6, 8)
    compiled = torch.compile(encoder, fullgraph=True, backend="aot_eager")
    expected = encoder(x, None, LEADING, True)
    with torch.no_grad():
        for twin in (copy.deepcopy(encoder), pickle.loads(pickle.dumps(encoder)), compiled):
            assert_close(twin(x, None, LEADING, True)[~LEADING], expected[~LEADING])


def test_attention_that_is_wrapped_after_the_swap_gets_float_masks():
    stock, x = layer(), torch.randn(2, 6, 8)
    ours = patched_copy(stock)
    for attention in (ours.self_attn, stock.self_attn):
        attention.forward = lambda *args, attn_mask, own=attention.forward, **options: own(
            *args, attn_mask=attn_mask + BIAS, **options
        )
    assert_close(ours(x, FUTURE), stock(x, FUTURE))


def bias_by_hook(module, name):
    module.register_forward_pre_hook(
        lambda _, args, options: (args, options | {name: options[name] + BIAS}), with_kwargs=True
    )


def bias_by_method(module, name):
    own = getattr(module, name)
    if name == "forward":
        module.forward = lambda x, src_mask, **options: own(x, src_mask + BIAS, **options)
    else:
        setattr(module, name, lambda x, mask, *args, **options: own(x, mask + BIAS, *args, **options))


BIASED = {
    "a hook on the attention": lambda first: bias_by_hook(first.self_attn, "attn_mask"),
    "a hook on the layer": lambda first: bias_by_hook(first, "src_mask"),
    "the layer's forward": lambda first: bias_by_method(first, "forward"),
    "the layer's attention block": lambda first: bias_by_method(first, "_sa_block"),
}


@pytest.mark.parametrize("way", BIASED)
def test_code_on_an_instance_that_adds_a_bias_to_the_mask_gets_float_masks(way):
    stock, x = MODELS["stack"](), torch.randn(2, 6, 8)
    ours = patched_copy(stock)
    for model in (ours, stock):
        BIASED[way](model.layers[0])
    assert_close(ours(x, FUTURE, None, False), stock(x, FUTURE, None, False))
