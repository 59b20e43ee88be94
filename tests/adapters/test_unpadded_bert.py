"""With `skip_padding`, Hugging Face's encoders give what they gave at the kept positions, and zeros elsewhere."""

import copy
import pickle

import pytest
import torch
from torch import nn

import fastmc
from tests.adapters.unpadded import PADDINGS, LowRank, rows_seen, skipping, with_gradients
from tests.nn.comparing import assert_close, assert_trained_fused, randomised

IDS, KEPT = torch.arange(3, 21).view(3, 6), ~PADDINGS["holes"]


def build(family="Bert", head="Model", dropout=0.0, **options):
    transformers = pytest.importorskip("transformers")  # which takes seconds, so not while tests are collected
    if family == "DistilBert":
        sizes = {"dim": 8, "n_layers": 2, "n_heads": 2, "hidden_dim": 12, "seq_classif_dropout": 0.0}
        sizes |= {"dropout": dropout, "attention_dropout": dropout}
    else:
        sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 12}
        sizes |= {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    config = getattr(transformers, f"{family}Config")(vocab_size=24, max_position_embeddings=10, **sizes, **options)
    return randomised(getattr(transformers, family + head)(config))


def check(stock, kept=KEPT, mask=None, *, ours=None, skips=True, **options):
    ours, mask = skipping(stock) if ours is None else ours, kept.long() if mask is None else mask
    with rows_seen() as seen:
        got = ours(IDS, attention_mask=mask, **options)
    expected = stock(IDS, attention_mask=mask, **options)
    computed = torch.cat([kept.any(1, keepdim=True), kept[:, 1:]], 1)
    assert seen[-1] == (computed.sum() if skips else kept.numel())
    assert not got[0][~computed].any()
    assert_close(with_gradients(got[0][computed], ours), with_gradients(expected[0][computed], stock))
    return got, expected


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("family", ["Bert", "DistilBert"])
def test_padding_anywhere(family, padding, implementation, launches):
    check(build(family, attn_implementation=implementation), ~PADDINGS[padding])
    assert launches["masked_attention" if padding == "left" else "varlen_attn", "backward"] == 2


@pytest.mark.parametrize(
    "family", ["Roberta", "XLMRoberta", "Camembert", "Electra", "Ernie", "RoCBert", "Data2VecText"]
)
def test_the_copies_of_bert(family, launches):
    check(build(family))
    assert_trained_fused(launches, "varlen_attn", 2)


@pytest.mark.parametrize("padding", ["right", "left"])
@pytest.mark.parametrize("family", ["Bert", "Roberta", "DistilBert"])
def test_a_classifier_reads_the_first_position_even_if_it_is_padding(family, padding):
    stock, mask, labels = build(family, "ForSequenceClassification"), ~PADDINGS[padding], torch.tensor([0, 1, 1])
    results = [
        (output.logits, with_gradients(output.loss, model))
        for model in (skipping(stock), stock)
        for output in [model(IDS, attention_mask=mask, labels=labels)]
    ]
    assert_close(*results)


def test_a_masked_language_model():
    stock, labels = build(head="ForMaskedLM"), IDS.masked_fill(~KEPT, -100)
    assert_close(*(with_gradients(m(IDS, KEPT, labels=labels).loss, m) for m in (skipping(stock), stock)))


@pytest.mark.parametrize("padding", ["left", "holes"])
@pytest.mark.parametrize("options", [{}, {"output_attentions": True}], ids=str)
def test_nan_in_the_padding(padding, options):
    ours, kept, x = skipping(build(attn_implementation="eager")), ~PADDINGS[padding], torch.randn(3, 6, 8)
    got, expected = (
        ours(inputs_embeds=y, attention_mask=kept, **options)[0][kept]
        for y in (x.masked_fill(~kept[..., None], torch.nan), x)
    )
    assert_close(got, expected)


def test_a_caller_s_own_mask():
    keys = KEPT[:, None, None]
    check(build(), mask=torch.where(keys, torch.linspace(-1, 1, 6), -1e9))
    check(build(), torch.ones_like(KEPT), keys & torch.ones(6, 6, dtype=torch.bool).tril(), skips=False)


@pytest.mark.parametrize("family", ["Bert", "DistilBert"])
def test_hidden_states_and_attention_weights(family):
    stock = build(family, attn_implementation="eager")
    ours = skipping(stock)
    got, expected = check(stock, ours=ours, output_hidden_states=True)
    assert_close(*([x[KEPT] for x in output.hidden_states] for output in (got, expected)))
    got, expected = check(stock, ours=ours, skips=False, output_attentions=True)
    assert_close(got.attentions, expected.attentions)
    check(stock, ours=ours, return_dict=False)  # the hooks that those calls have left change nothing


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_replays_our_dropout(reentrant, launches):
    plain = skipping(build(dropout=0.2)).train()
    recomputing, gradients = copy.deepcopy(plain), []
    recomputing.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for model in (plain, recomputing):
        torch.manual_seed(1)
        model(IDS, KEPT)[0].sin().sum().backward()
        gradients.append([parameter.grad for parameter in model.encoder.parameters()])
    assert_close(*gradients)
    assert (launches["varlen_attn", "forward"], launches["dropout", "backward"]) == (2 + 4, 4 + 4)


@pytest.mark.parametrize("family", ["Bert", "DistilBert"])
def test_a_feed_forward_layer_in_chunks(family):
    stock = build(family, chunk_size_feed_forward=3)
    assert_close(skipping(stock)(IDS, KEPT)[0][KEPT], stock(IDS, KEPT)[0][KEPT])


def test_autocast():
    stock = build()
    with torch.autocast("cpu", torch.bfloat16):
        got, expected = (model(IDS, KEPT)[0][KEPT] for model in (skipping(stock), stock))
    torch.testing.assert_close(got, expected, atol=0.02, rtol=0.02)


class Bottleneck(nn.Module):
    def __init__(self, output):
        super().__init__()
        self.output, self.extra = output, nn.Linear(8, 8)

    def forward(self, x, residual):
        return self.output(x, self.extra(residual))


def test_wrapped_parts_are_called_on_the_rows():
    stock = build()
    layer = stock.encoder.layer[1]
    layer.attention.self.query, layer.output = LowRank(layer.attention.self.query), Bottleneck(layer.output)
    check(stock)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_quantisation_that_takes_its_range_from_the_batch_runs_padded():
    def quantised(model):
        return torch.ao.quantization.quantize_dynamic(model.eval(), {nn.Linear})

    stock = build()
    assert "other values without" in fastmc.patch(quantised(stock), skip_padding=True).notes["encoder"]
    assert_close(quantised(skipping(stock))(IDS, KEPT)[0][KEPT], quantised(stock)(IDS, KEPT)[0][KEPT])


def test_a_hook_sees_the_padded_batch():
    stock, seen = build(), []
    ours = skipping(stock)
    for model in (ours, stock):
        model.encoder.layer[0].register_forward_hook(lambda _, args, output: seen.append(output))
    check(stock, ours=ours, skips=False)
    assert_close(*seen)
    assert "layer.0 has hooks" in fastmc.patch(stock, skip_padding=True).notes["encoder"]


def test_the_report_says_what_runs_padded():
    model = build()
    assert "skip_padding=True" in fastmc.patch(model).notes["encoder"]
    assert "decoder" in fastmc.patch(build(is_decoder=True), skip_padding=True).notes["encoder"]

    class Doubled(type(model.encoder.layer[1].attention)):
        def forward(self, *args, **options):
            return 2 * super().forward(*args, **options)[0], None

    model.encoder.layer[1].attention.__class__ = Doubled
    assert "layer.1.attention has other code" in fastmc.patch(model, skip_padding=True).notes["encoder"]


def test_a_model_saves_pickles_and_compiles(tmp_path):
    stock = build().eval()
    ours = skipping(stock)
    ours.save_pretrained(tmp_path)
    assert not any(b"fastmc" in file.read_bytes() for file in tmp_path.iterdir())
    assert_close(type(stock).from_pretrained(tmp_path)(IDS, KEPT)[0], stock(IDS, KEPT)[0])
    check(stock, ours=pickle.loads(pickle.dumps(ours)))
    assert_close(torch.compile(ours, fullgraph=True, backend="eager")(IDS, KEPT)[0], ours(IDS, KEPT)[0])
