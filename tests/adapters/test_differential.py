"""At its kept positions, a patched model gives what the stock model gives with gradients on.

Each case draws a model, a user's change to it, masks, options and a mode. Only the public API is used, so the same file
runs on any release.
"""

import copy
import random
from contextlib import nullcontext
from typing import NamedTuple

import pytest
import torch
from torch import nn

import fastmc
from tests.adapters.changes import CHANGES

pytestmark = pytest.mark.filterwarnings("ignore")
BATCH, LENGTH, WIDTH = 3, 6, 8
FUTURE = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
# True marks the padding. Every sample keeps its first position, so that no query has all its keys hidden.
PADDINGS = None, torch.arange(6) >= torch.tensor([[6], [3], [2]]), torch.arange(18).view(3, 6) % 6 * 7 % 4 == 3
MODES = {
    "training": nullcontext,
    "gradients": nullcontext,
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "traced": torch.no_grad,
    "compiled": torch.no_grad,
}


class Case(NamedTuple):
    """A stock model and how to call it. `run(model, x, is_oracle)` returns the output as [B,T,width]."""

    model: nn.Module
    run: object
    padding: torch.Tensor | None


def as_floats(mask, hidden=-torch.inf):
    return mask if mask is None or mask.is_floating_point() else torch.zeros(mask.shape).masked_fill(mask, hidden)


def draw_masks(draw, change):
    """Return the padding, the masks for the patched model, and masks that mean the same to stock torch."""
    padding = draw(PADDINGS)
    given = draw([padding, padding, as_floats(padding), as_floats(padding, -1e9), as_floats(padding, -1000.0)])
    window = FUTURE.triu(3) | FUTURE.T.tril(-3) & (torch.arange(LENGTH) > 0)
    mask = draw([None, None, FUTURE, as_floats(FUTURE), window, torch.randn(LENGTH, LENGTH), torch.zeros(FUTURE.shape)])
    is_causal = draw([None, False, True])
    if is_causal and change == "the attention block":
        mask = FUTURE  # This block reads only the flag, so stock torch has no way to say that both apply.
    if not is_causal:
        return padding, (mask, given, is_causal), (mask, given, is_causal)
    both = as_floats(FUTURE) + (0 if mask is None else as_floats(mask))
    return padding, (mask, given, True), (both, given, both.equal(as_floats(FUTURE)))


def layer_options(draw):
    return {"batch_first": draw([True, True, False]), "norm_first": draw([False, False, True]), "dropout": 0.0}


def in_layout(batch_first, call):
    flip = (lambda x: x) if batch_first else (lambda x: x.transpose(0, 1))
    return lambda model, x, is_oracle: flip(call(model, flip(x), is_oracle))


def encoder(draw, change):
    options, (padding, *masks) = layer_options(draw), draw_masks(draw, change)
    model = nn.TransformerEncoderLayer(WIDTH, 2, 12, activation=draw(["relu", "gelu"]), **options)
    if draw([True, True, False]):
        model = nn.TransformerEncoder(model, 2, draw([None, nn.LayerNorm(WIDTH)]))
    else:
        masks = [(mask, given, bool(is_causal)) for mask, given, is_causal in masks]
    return Case(model, in_layout(options["batch_first"], lambda model, x, oracle: model(x, *masks[oracle])), padding)


def transformer(draw, change):
    options, (padding, *masks) = layer_options(draw), draw_masks(draw, change)

    def call(model, x, is_oracle):
        mask, given, is_causal = masks[is_oracle]
        paddings = dict.fromkeys(["src_key_padding_mask", "tgt_key_padding_mask", "memory_key_padding_mask"], given)
        return model(x.sin(), x, tgt_mask=mask, tgt_is_causal=is_causal, **paddings)

    return Case(nn.Transformer(WIDTH, 2, 1, 1, 12, **options), in_layout(options["batch_first"], call), padding)


def attention(draw, change):
    batch_first, need_weights, (_, *masks) = draw([True, False]), draw([True, False]), draw_masks(draw, change)

    def call(model, x, is_oracle):
        mask, padding, is_causal = masks[is_oracle]
        return model(x, x, x, padding, need_weights, mask, is_causal=bool(is_causal))[0]

    return Case(nn.MultiheadAttention(WIDTH, 2, batch_first=batch_first), in_layout(batch_first, call), None)


def recurrence(draw, change):
    batch_first = draw([True, False])
    model = draw([nn.GRU, nn.LSTM])(WIDTH, 5, draw([1, 2]), batch_first=batch_first, bidirectional=draw([True, False]))
    return Case(model, in_layout(batch_first, lambda model, x, is_oracle: model(x)[0]), None)


def bert(draw, change):
    transformers, padding = pytest.importorskip("transformers"), draw(PADDINGS[1:])
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 12}
    sizes |= {"vocab_size": 2, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(**sizes, initializer_range=0.3, attn_implementation=draw(["sdpa", "eager"]))
    model = transformers.BertModel(config, add_pooling_layer=False)
    return Case(model, lambda model, x, _: model(inputs_embeds=x, attention_mask=(~padding).long())[0], padding)


class Runner(nn.Module):
    def __init__(self, case, model):
        super().__init__()
        self.run, self.model = case.run, model

    def forward(self, x):
        return self.run(self.model, x, False)


@pytest.mark.parametrize("seed", range(400))
def test_a_patched_model_equals_the_oracle(seed, monkeypatch):
    draw = random.Random(seed).choice
    torch.manual_seed(seed)
    kind = draw([encoder, encoder, encoder, transformer, transformer, attention, recurrence, bert])
    change, skip_padding = draw([*CHANGES, "nothing", "nothing"]), draw([True, False])
    case = kind(draw, change)
    # Compiling is slow. And it ignores a replacement in `torch.nn.functional`, even in a stock model.
    mode = "compiled" if seed % 40 == 0 and not change.startswith("F.") else draw([*MODES][:-1])
    is_changed_first = draw([True, False])
    print(f"{kind.__name__}, {change}, {mode}, {skip_padding=}, {is_changed_first=}")

    stock = case.model.train(mode == "training")
    ours = copy.deepcopy(stock)
    if not is_changed_first:
        assert fastmc.patch(ours, skip_padding=skip_padding).swapped or kind is bert
    for model in (stock, ours):
        torch.manual_seed(seed)
        CHANGES[change](model, monkeypatch)
    if is_changed_first:
        fastmc.patch(ours, skip_padding=skip_padding)

    x, run = torch.randn(BATCH, LENGTH, WIDTH, requires_grad=True), Runner(case, ours)
    kept = torch.ones(BATCH, LENGTH, dtype=torch.bool) if case.padding is None else ~case.padding
    with MODES[mode]() if mode == "autocast" else nullcontext():
        expected = case.run(stock, x, True)
    with MODES[mode]():
        if mode == "traced":
            run = torch.jit.trace(run, torch.randn_like(x), check_trace=False)
        elif mode == "compiled":
            torch.compiler.reset()
            run = torch.compile(run, backend="eager")
        got = run(x)

    tolerance = 0.1 if mode == "autocast" else 1e-4
    torch.testing.assert_close(got[kept], expected[kept], rtol=tolerance, atol=tolerance)
    assert got.stride() == expected.stride()
    if mode in ("training", "gradients"):
        gradients = [
            torch.autograd.grad(y[kept].sin().sum(), [x, *model.parameters()], materialize_grads=True)
            for y, model in ((got, ours), (expected, stock))
        ]
        torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)
