"""Changes that the differential test does not draw: to third-party modules, BERT's functions and our own layers."""

import copy
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

import fastmc
from tests.adapters import look_alikes
from tests.adapters.changes import LowRank, scaled
from tests.adapters.patching import patched_copy
from tests.adapters.unpadded import PADDINGS, skipping
from tests.nn.comparing import assert_close, assert_same_results, assert_trained_fused

PADDING = PADDINGS["right"]


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 12, 0.0, batch_first=True), 2).eval()


@pytest.mark.parametrize("part", ["", "AGRUCell", "AGRUCell.W"])
def test_a_third_party_method_replaced_after_patch_runs(part, launches, monkeypatch):
    stock = look_alikes.AttentionGRU()
    ours, cls = patched_copy(stock), type(stock.get_submodule(part))
    with monkeypatch.context() as patches:
        patches.setattr(cls, "forward", scaled(cls.forward))
        for model in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
            assert_same_results(model, stock, *stock.example())
        assert not launches
    assert_same_results(ours, stock, *stock.example())
    assert_trained_fused(launches, "gated_gru")


def test_a_global_hook_reaches_the_parts_of_a_third_party_module():
    stock = look_alikes.AttentionGRU()
    ours = patched_copy(stock)
    with nn.modules.module.register_module_forward_hook(lambda module, args, y: y / 2):
        assert_same_results(ours, stock, *stock.example())


def test_compiled_coattention_averages_an_empty_query_as_the_original_does():
    stock = look_alikes.BiDAFAttention().eval()
    *inputs, query_mask = stock.example()
    query_mask[1] = 0
    torch.compiler.reset()
    assert_close(torch.compile(patched_copy(stock), backend="eager")(*inputs, query_mask), stock(*inputs, query_mask))


def test_a_function_mode_sees_torch_s_own_calls():
    class Halving(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return (scaled(function) if function is F.multi_head_attention_forward else function)(*args, **kwargs or {})

    stock, x = encoder(), torch.randn(3, 6, 8)
    ours = skipping(stock)
    with Halving():
        assert_close(ours(x, None, PADDING)[~PADDING], stock(x, None, PADDING)[~PADDING])


@pytest.mark.parametrize("variant", ["dmn", "dmn+"])
@pytest.mark.parametrize("part", ["gate_hidden", "gate_out", "episode", "update"])
def test_the_episodic_memory_calls_a_layer_that_has_hooks(variant, part, launches):
    plain, calls = fastmc.nn.EpisodicMemory(6, 2, variant), []
    hooked, args = copy.deepcopy(plain), (torch.randn(3, 5, 6), torch.randn(3, 6), torch.tensor([5, 0, 2]))
    for layer in hooked.get_submodule(part).modules():
        layer.register_forward_hook(lambda *_: calls.append(1))
    assert_same_results(hooked, plain, *args)
    assert len(calls) == 2
    assert_trained_fused(launches, "episodic_memory")


@pytest.mark.parametrize(
    ("make", "path", "inputs"),
    [
        (lambda: fastmc.nn.EpisodicMemory(6), "gate_hidden", (torch.randn(3, 5, 6), torch.randn(3, 6))),
        (lambda: fastmc.models.ReCoSa(9, hidden_size=4, heads=2, blocks=1), "embedding", torch.ones(2, 1, 1, 2).long()),
    ],
)
def test_a_pruned_layer_of_ours_follows_a_loaded_checkpoint(make, path, inputs):
    saved, loaded = make().eval(), make().eval()
    inputs = inputs if isinstance(inputs, tuple) else (inputs[0], inputs[1, 0])
    for model in (saved, loaded):
        prune.l1_unstructured(model.get_submodule(path), "weight", 0.3)
    loaded.load_state_dict(saved.state_dict())
    assert_close(loaded(*inputs), saved(*inputs))


def test_our_attention_placed_by_hand_keeps_a_stock_layer_causal():
    layer, x = encoder().layers[0], torch.randn(3, 6, 8)
    layer.self_attn = fastmc.nn.MultiheadAttention(8, 2, batch_first=True)
    with torch.no_grad():
        for model in (layer, pickle.loads(pickle.dumps(layer))):
            assert_close(model(x, is_causal=True)[:, :4], model(x[:, :4], is_causal=True))


def with_lora(model):
    for layer in model.layers:
        layer.linear1 = LowRank(layer.linear1)
    return model


@pytest.mark.parametrize("skip_padding", [False, True])
@pytest.mark.parametrize(
    ("make", "options", "cause"),
    [
        (encoder, {"src_key_padding_mask": PADDING}, None),
        (encoder, {"mask": nn.Transformer.generate_square_subsequent_mask(6), "is_causal": True}, None),
        (encoder, {"src_key_padding_mask": PADDING * -1000.0}, None),
        (encoder, {"src_key_padding_mask": PADDING, "is_causal": True}, "ignores is_causal"),
        (encoder, {"mask": torch.ones(6, 6)}, "each nonzero entry"),
        (encoder, {"mask": torch.zeros(6, 6), "is_causal": True}, "both apply"),
        (lambda: with_lora(encoder()), {"src_key_padding_mask": PADDING}, "linear1: it is a LowRank"),
    ],
)
def test_a_result_that_torch_s_inference_would_not_give_is_announced_once(make, options, cause, skip_padding):
    model = make()
    fastmc.patch(model, skip_padding=skip_padding)
    with torch.no_grad(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            model(torch.randn(3, 6, 8), **options)
    assert [cause in str(x.message) for x in caught] == [True] * (cause is not None)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("padding", [*PADDINGS.values(), PADDING * -1000.0, torch.ones(3, 6, dtype=torch.bool)])
def test_inference_has_zeros_where_torch_s_has_even_when_traced(padding):
    stock, x = encoder(), torch.randn(3, 6, 8)
    ours = patched_copy(stock)
    traced = torch.jit.trace(ours, example_kwarg_inputs={"src": x, "src_key_padding_mask": PADDING.to(padding.dtype)})
    with torch.no_grad():
        expected = torch.zeros_like(x) if padding.all() else stock(x, None, padding)
        for model in (ours, traced):
            assert_close(model(x, src_key_padding_mask=padding), expected)


@pytest.mark.parametrize("cell", [nn.GRU, nn.LSTM])
@pytest.mark.parametrize("dtypes", [(torch.float32,) * 2, (torch.bfloat16, torch.float32), (torch.bfloat16,) * 2])
def test_autocast_gives_torch_s_dtypes(cell, dtypes):
    stock, x, h = cell(4, 6), torch.randn(5, 2, 4, dtype=dtypes[0]), torch.randn(1, 2, 6, dtype=dtypes[1])
    args = x, (h, h) if cell is nn.LSTM else h
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(patched_copy(stock)(*args), stock(*args), rtol=0, atol=0.05)


class TestBert:
    @pytest.fixture(autouse=True)
    def transformers(self):
        self.library = pytest.importorskip("transformers")
        self.source = self.library.models.bert.modeling_bert
        self.ids, self.mask = torch.arange(18).view(3, 6), (~PADDING).long()

    def model(self, head="BertForSequenceClassification", **options):
        sizes = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = self.library.BertConfig(**sizes, intermediate_size=12, initializer_range=0.3, **options)
        return getattr(self.library, head)(config).eval()

    def assert_same(self, ours, stock):
        assert_same_results(ours, stock, call=lambda model: model(self.ids, self.mask).logits)

    def test_an_attention_function_that_changes_only_gradients(self, monkeypatch):
        def fixed_weights(layer, query, key, *args, attend=self.source.eager_attention_forward, **options):
            return attend(layer, query.detach(), key.detach(), *args, **options)

        stock = self.model(attn_implementation="eager")
        ours = skipping(stock)
        monkeypatch.setattr(self.source, "eager_attention_forward", fixed_weights)
        self.assert_same(ours, stock)

    def test_a_registered_attention_function(self, monkeypatch):
        stock, registry = self.model(attn_implementation="sdpa"), self.source.ALL_ATTENTION_FUNCTIONS
        ours = skipping(stock)
        monkeypatch.setitem(registry, "sdpa", scaled(registry["sdpa"]))
        self.assert_same(ours, stock)

    def test_an_inner_hidden_state_gets_its_gradient(self):
        def gradient(model):
            output = model(self.ids, self.mask, output_hidden_states=True)
            return torch.autograd.grad(output.logits.sum(), output.hidden_states[1])[0][~PADDING]

        stock = self.model()
        assert_close(gradient(skipping(stock)), gradient(stock))

    def test_a_question_answering_head_gets_a_note(self):
        assert "loss" in fastmc.patch(self.model("BertForQuestionAnswering"), skip_padding=True).notes[""]

    def test_an_older_transformers_is_named(self, monkeypatch):
        model = self.model("BertModel")
        monkeypatch.setattr("transformers.__version__", "4.57.1")
        assert "needs transformers 5" in fastmc.patch(model, skip_padding=True).notes["encoder"]

    def test_an_unknown_model_is_named(self):
        config = self.library.GPT2Config(n_embd=8, n_layer=1, n_head=2, vocab_size=9)
        assert list(fastmc.patch(self.library.GPT2LMHeadModel(config)).notes) == ["transformer"]


@pytest.mark.filterwarnings("ignore")
def test_the_report_says_why_nothing_was_found():
    model = nn.Sequential(nn.LSTM(4, 4))
    assert "quantised" in fastmc.patch(torch.ao.quantization.quantize_dynamic(model)).unsupported["0"]
    assert "TorchScript" in fastmc.patch(torch.jit.script(model)).unsupported["0"]
    assert "no recurrent or attention module" in fastmc.patch(nn.Linear(2, 2)).notes[""]


def test_printing_a_model_shows_what_is_patched():
    model = patched_copy(nn.Sequential(nn.GRU(4, 6), nn.Linear(6, 2)))
    assert "(0): GRU(4, 6, patched by fastmc)" in str(model)
    fastmc.unpatch(model)
    assert "fastmc" not in str(model)
