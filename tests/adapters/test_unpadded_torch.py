"""With `skip_padding`, torch's stacks give what they gave at the kept positions, and zeros elsewhere."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import fastmc
from tests.adapters.unpadded import PADDINGS, LowRank, rows_seen, skipping, with_gradients
from tests.nn.comparing import assert_close, assert_trained_fused, randomised

pytestmark = pytest.mark.filterwarnings(
    "ignore:enable_nested_tensor", "ignore:The PyTorch API of nested", "ignore:Support for mismatched"
)
HOLES = PADDINGS["holes"]
MEMORY = torch.tensor([[1, 0, 0, 1], [0, 0, 0, 0], [0, 1, 1, 1]]).bool()
FUTURE = torch.ones(6, 6, dtype=torch.bool).triu(1)


def additive(mask, hidden=-torch.inf):
    return torch.zeros(mask.shape).masked_fill(mask, hidden)


def bias(*shape):
    return torch.arange(torch.Size(shape).numel()).view(shape).sin()


def encoder(kind=nn.TransformerEncoderLayer, norm=True, **options):
    layer = kind(8, 2, 12, **{"dropout": 0.0, "batch_first": True, **options})
    return randomised(nn.TransformerEncoder(layer, 2, nn.LayerNorm(8) if norm else None))


def transformer(**options):
    return randomised(nn.Transformer(8, 2, 1, 2, 12, **{"dropout": 0.0, "batch_first": True, **options}))


def check_encoder(stock, padding=HOLES, mask=None, *, ours=None, skips=True, is_causal=None, stock_mask=None):
    """Compare outputs and gradients with `stock`, which gets `stock_mask` instead of `mask` if that is given."""
    ours, x = skipping(stock) if ours is None else ours, torch.randn(3, 6, 8, requires_grad=True)
    kept = ~padding if padding.dtype == torch.bool else padding > -1e4
    with rows_seen() as seen:
        output = ours(x.masked_fill(~kept[..., None], torch.nan), mask, padding, is_causal)
    assert max(seen) == (kept.sum() if skips else kept.numel())
    assert not output[~kept].any()
    expected = stock(x, mask if stock_mask is None else stock_mask, padding, False)
    masks = [m for m in (mask, padding) if m is not None and m.requires_grad]
    assert_close(with_gradients(output[kept], ours, x, *masks), with_gradients(expected[kept], stock, x, *masks))


@pytest.mark.parametrize("hidden", [None, -torch.inf, -1e9])
@pytest.mark.parametrize("padding", PADDINGS)
def test_padding_anywhere_and_in_any_form(padding, hidden, launches):
    check_encoder(encoder(), PADDINGS[padding] if hidden is None else additive(PADDINGS[padding], hidden))
    assert_trained_fused(launches, "varlen_attn", 2)


MASKS = {
    "causal": (FUTURE, "varlen_attn"),
    "causal in floats": (additive(FUTURE), "varlen_attn"),
    "a window": (FUTURE.triu(3) | FUTURE.T.tril(-2), "masked_attention"),
    "a learned bias": (bias(6, 6).requires_grad_(), "masked_attention"),
    "one for each head": ((bias(6, 6, 6) > 0.3) & ~torch.eye(6, dtype=torch.bool), "masked_attention"),
}


@pytest.mark.parametrize("mask", MASKS)
def test_masks_refer_to_positions_in_the_padded_batch(mask, launches):
    check_encoder(encoder(), HOLES, MASKS[mask][0])
    assert_trained_fused(launches, MASKS[mask][1], 2)


@pytest.mark.parametrize("mask", [None, FUTURE, MASKS["a window"][0], bias(6, 6)])
def test_float_padding_may_also_bias_the_kept_keys(mask):
    check_encoder(encoder(), (additive(HOLES) + bias(3, 6)).requires_grad_(), mask)


def test_is_causal_needs_no_mask_and_applies_beside_one():
    check_encoder(encoder(), is_causal=True, stock_mask=FUTURE)
    with pytest.warns(UserWarning, match="both apply"):
        check_encoder(encoder(), mask=MASKS["a window"][0], is_causal=True, stock_mask=MASKS["a window"][0] | FUTURE)


@pytest.mark.parametrize("activation", ["gelu", nn.ReLU(), nn.PReLU(), lambda x: x * x.sigmoid()], ids=range(4))
def test_any_activation(activation):
    check_encoder(encoder(activation=activation, norm=False, bias=False))


def test_a_batch_of_padding_alone():
    ours, x = skipping(encoder(dropout=0.1)), torch.randn(3, 6, 8, requires_grad=True)
    output, gradients = with_gradients(ours(x, None, torch.ones(3, 6, dtype=torch.bool)), ours, x)
    assert not any(y.any() for y in (output, *gradients))


def test_a_batch_without_padding_is_not_gathered(launches):
    stock, x = encoder(), torch.randn(3, 6, 8)
    assert_close(skipping(stock)(x, None, torch.zeros_like(HOLES)), stock(x))
    assert not launches["varlen_attn", "forward"]


def test_an_unbatched_input():
    stock, x, padding = encoder(batch_first=False), torch.randn(6, 8), HOLES[0]
    assert_close(skipping(stock)(x, None, padding), stock(x, None, padding) * ~padding[:, None])


@pytest.mark.parametrize(
    ("mask", "padding", "name"),
    [(None, HOLES.T, "key_padding_mask"), (None, HOLES.long(), "key_padding_mask"), (FUTURE[1:], HOLES, "attn_mask")],
)
def test_a_mask_that_does_not_fit_is_refused(mask, padding, name):
    with pytest.raises((TypeError, ValueError), match=name):
        skipping(encoder())(torch.randn(3, 6, 8), mask, padding)


CALLS = {
    "causal": {"tgt_mask": FUTURE},
    "masks on everything": {"src_mask": bias(4, 4), "tgt_mask": bias(6, 6), "memory_mask": bias(6, 6, 4)},
    "causal memory": {"memory_mask": FUTURE[:, :4], "memory_is_causal": True},
    "only the source padded": {"tgt_key_padding_mask": None},
    "only the target padded": {"src_key_padding_mask": None, "memory_key_padding_mask": None},
    "the decoder reads the padding": {"memory_key_padding_mask": None},
    "the decoder reads some of it": {"memory_key_padding_mask": MEMORY.roll(1, 1), "src_mask": bias(6, 4, 4)},
    "an empty source": dict.fromkeys(["src_key_padding_mask", "memory_key_padding_mask"], MEMORY | MEMORY[:, 1:2]),
}
PADDED = {"src_key_padding_mask": MEMORY, "memory_key_padding_mask": MEMORY.clone(), "tgt_key_padding_mask": HOLES}


@pytest.mark.parametrize("options", [{}, {"batch_first": False, "norm_first": True}], ids=str)
@pytest.mark.parametrize("call", CALLS)
def test_a_whole_transformer(call, options):
    stock, masks = transformer(**options), PADDED | CALLS[call]
    ours, inputs = skipping(stock), [torch.randn(3, length, 8, requires_grad=True) for length in (4, 6)]
    kept = torch.ones_like(HOLES) if masks["tgt_key_padding_mask"] is None else ~HOLES

    def run(model):
        layout = 0, int(not model.batch_first)
        return model(*(x.transpose(*layout) for x in inputs), **masks).transpose(*layout)

    with rows_seen() as seen:
        output = run(ours)
    assert seen[-1] == kept.sum()
    assert not output[~kept].any()
    assert_close(with_gradients(output[kept], ours, *inputs), with_gradients(run(stock)[kept], stock, *inputs))
    with torch.no_grad():
        assert_close(run(ours.eval()), output)


def test_is_causal_holds_where_the_decoder_reads_the_padding():
    stock, x, y, padding = transformer(), torch.randn(3, 6, 8), torch.randn(3, 4, 8), PADDINGS["right"]
    got = skipping(stock)(x, y, src_key_padding_mask=padding, src_is_causal=True)
    assert_close(got, stock(x, y, FUTURE, src_key_padding_mask=padding))


def test_dropout_is_ours_and_is_replayed_by_a_checkpoint(launches):
    ours, x = skipping(encoder(dropout=0.3)), torch.randn(3, 6, 8, requires_grad=True)
    results = []
    for run in (ours, lambda *args: checkpoint(ours, *args, use_reentrant=False)):
        torch.manual_seed(1)
        results.append(with_gradients(run(x, None, HOLES), ours, x))
    assert_close(*results)
    assert launches["dropout", "backward"] == 2 * 2 * 3
    assert not torch.allclose(results[0][0], ours.eval()(x, None, HOLES), atol=0.01)


def test_autocast():
    stock, x, y = transformer(), torch.randn(3, 4, 8), torch.randn(3, 6, 8)
    with torch.autocast("cpu", torch.bfloat16):
        got, expected = (model(x, y, tgt_mask=bias(6, 6), **PADDED)[~HOLES] for model in (skipping(stock), stock))
    torch.testing.assert_close(got, expected, atol=0.02, rtol=0.02)


class Gated(nn.TransformerEncoderLayer):
    def _ff_block(self, x):
        return self.linear2(F.silu(self.linear1(x))) * x.sigmoid()


class Smoothed(nn.TransformerEncoderLayer):
    def _ff_block(self, x):
        return super()._ff_block(x + x.roll(1, 1))


class Halved(nn.TransformerEncoderLayer):
    def forward(self, *args, **options):
        return super().forward(*args, **options) / 2


class BatchNorm(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.flatten(0, -2)).view_as(x)


class Recording(nn.Identity):
    def forward(self, x):
        self.last = x
        return x


def test_parts_that_treat_each_position_alone_are_called_on_the_rows():
    check_encoder(encoder(Gated))
    stock = encoder()
    ours = skipping(stock)
    stock.layers[1].linear1 = LowRank(stock.layers[1].linear1)
    nn.utils.parametrizations.weight_norm(stock.layers[0].linear2)
    check_encoder(stock)
    ours.layers = copy.deepcopy(stock.layers)  # after the swap, and with torch's own attention
    check_encoder(stock, ours=ours)


def replacing(name, part):
    return lambda stack: stack.set_submodule(name, part)


EDITS = {
    "has hooks": lambda stack: stack.layers[1].linear2.register_forward_hook(lambda _, x, y: y * len(y)),
    "norm gives other values": replacing("norm", BatchNorm(8)),
    "see layers.0.norm1": replacing("layers.0.norm1", BatchNorm(8)),
    "see layers.0._ff_block": replacing("layers.0", Smoothed(8, 2, 12, 0.0, batch_first=True)),
    "layers.1 has other code": replacing("layers.1", Halved(8, 2, 12, 0.0, batch_first=True)),
    "stores dropout1.last": replacing("layers.0.dropout1", Recording()),
    "add_zero_attn": replacing("layers.0.self_attn", nn.MultiheadAttention(8, 2, add_zero_attn=True, batch_first=True)),
}


@pytest.mark.parametrize("reason", EDITS)
def test_what_may_read_the_padding_runs_padded(reason):
    stock, x = encoder(), torch.randn(3, 6, 8)
    edited_later = skipping(stock)
    for model in (stock, edited_later):
        EDITS[reason](model)
    edited_first = copy.deepcopy(stock)
    assert reason in fastmc.patch(edited_first, skip_padding=True).notes[""]
    expected = stock(x, None, HOLES)
    assert_close(edited_first(x, None, HOLES), expected)
    assert_close(edited_later(x, None, HOLES), expected * ~HOLES[..., None])


class DropPath(nn.Module):
    """Stochastic depth, which drops whole samples. On gathered rows it would drop single positions."""

    def __init__(self, p):
        super().__init__()
        self.keep = 1 - p

    def forward(self, x):
        if not self.training:
            return x
        return x * x.new_empty(len(x), *[1] * (x.dim() - 1)).bernoulli_(self.keep) / self.keep


@pytest.mark.parametrize("p", [0.01, 0.05, 0.1])
def test_stochastic_depth_runs_padded_even_if_it_seldom_drops_a_sample(p):
    model = encoder()
    model.layers[1].dropout1 = DropPath(p)
    assert "see layers.1.dropout1" in fastmc.patch(model, skip_padding=True).notes.get("", "")


def test_a_subclass_of_the_stack():
    class Scaled(nn.TransformerEncoder):
        def forward(self, src, *args):
            return super().forward(src * 2, *args)

    class Rewritten(nn.TransformerEncoder):
        def forward(self, src):
            return self.layers[0](src)

    stock = encoder()
    stock.__class__ = Scaled
    check_encoder(stock)
    stock.__class__ = Rewritten
    assert "does not call" in fastmc.patch(stock, skip_padding=True).notes[""]


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = transformer()

    def forward(self, x, y, source, target):
        masks = {"src_key_padding_mask": source, "memory_key_padding_mask": source.clone()}
        return self.model(x, y, tgt_key_padding_mask=target, **masks)


TWINS = {
    "copy": lambda model, _: copy.deepcopy(model),
    "pickle": lambda model, _: pickle.loads(pickle.dumps(model)),
    "compile": lambda model, _: torch.compile(model, fullgraph=True, backend="eager"),
    "export": lambda model, example: torch.export.export(model, example).module(),
    "trace": torch.jit.trace,
    "make_fx": lambda model, example: make_fx(model)(*example),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit.trace")
@pytest.mark.parametrize("twin", TWINS)
def test_a_copy_or_a_graph_gives_the_same_for_other_padding(twin):
    ours, x, y = skipping(Translator().eval()), torch.randn(3, 4, 8), torch.randn(3, 6, 8)
    example = x, y, torch.zeros_like(MEMORY), PADDINGS["right"]
    inputs = x.masked_fill(MEMORY[..., None], torch.nan), y.masked_fill(HOLES[..., None], torch.inf), MEMORY, HOLES
    assert_close(TWINS[twin](ours, example)(*inputs), ours(*inputs))


def test_vmap_runs_padded():
    ours, x, paddings = skipping(encoder()), torch.randn(3, 6, 8), torch.stack([HOLES, PADDINGS["left"]])
    got = torch.func.vmap(lambda padding: ours(x, None, padding))(paddings)
    assert_close(got, torch.stack([ours(x, None, padding) for padding in paddings]))
