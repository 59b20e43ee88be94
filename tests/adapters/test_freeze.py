"""`fastmc.freeze`."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import fastmc
from fastmc import backends
from fastmc.backends import cpu
from fastmc.weights import FORMATS, FrozenWeight
from tests.ops.checking import assert_same_bits, holes
from tests.targets.cpu import instruction_set, matrix_unit

ERRORS = {"float32": 2e-6, "float16": 6e-4, "bfloat16": 6e-3, "int8": 1.5e-2}  # relative RMS, as the manual states
KERNELS = {name: partial(instruction_set, name) for name in cpu.module().instruction_sets()}
KERNELS["amx_in_software"] = partial(matrix_unit, "amx_in_software")
each_format = pytest.mark.parametrize("weights", FORMATS)


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@pytest.fixture
def never_thawed(monkeypatch):
    """Any code that unpacks a weight, instead of multiplying by it as it is, fails."""
    return partial(monkeypatch.setattr, FrozenWeight, "thaw", None)


def assert_near(got, expected, weights="float32"):
    got, expected = (torch.cat([y.flatten() for y in tree_leaves(x) if y is not None]) for x in (got, expected))
    assert got.dtype == expected.dtype
    assert (got - expected).norm() <= ERRORS[weights] * expected.norm()


def packed_names(model):
    return {name for name, x in model.named_parameters() if isinstance(x, FrozenWeight)}


def encoder(**options):
    return nn.TransformerEncoder(
        nn.TransformerEncoderLayer(50, 2, 70, **options), 2, enable_nested_tensor=options == {"batch_first": True}
    )


def decoded(attention, x):
    cache = fastmc.nn.KVCache(9)
    return [attention(y, y, y, cache=cache, need_weights=False)[0] for y in x.split(3, 1)]


PADDING = torch.arange(9) >= torch.tensor([9, 2, 5])[:, None]
# Each is a layer, and how to call it on [3,9,50].
LAYERS = {
    "lstm": (lambda: nn.LSTM(50, 70, 2, bidirectional=True), lambda m, x: m(x)),
    "projected lstm": (lambda: nn.LSTM(50, 70, proj_size=21), lambda m, x: m(x)),
    "packed gru": (
        lambda: nn.GRU(50, 33, bias=False),
        lambda m, x: m(pack_padded_sequence(x, [4, 9, 1], True, False))[0].data,
    ),
    "masked rnn": (
        lambda: fastmc.nn.RNN(50, 41, batch_first=True),
        lambda m, x: m(x, mask=x[..., 0] > -1, reset=x[..., 1] > 1),
    ),
    "cell": (lambda: nn.GRUCell(50, 64), lambda m, x: m(x[:, 0], m(x[:, 1]))),
    "gated gru": (lambda: fastmc.nn.GatedGRU(50, 36, mode="agru"), lambda m, x: m(x, x[..., 0].sigmoid())),
    "dmn": (lambda: fastmc.nn.EpisodicMemory(50), lambda m, x: m(x, x[:, 0])[0]),
    "dmn+": (lambda: fastmc.nn.EpisodicMemory(50, variant="dmn+"), lambda m, x: m(x, x[:, 0])[0]),
    "cached attention": (lambda: fastmc.nn.MultiheadAttention(50, 5, batch_first=True), decoded),
    "decoder": (lambda: nn.TransformerDecoderLayer(50, 5, 90, batch_first=True), lambda m, x: m(x, x[:, :4])),
    "encoder": (partial(encoder, batch_first=True), lambda m, x: m(x, src_key_padding_mask=PADDING)),
    "norm-first encoder": (
        partial(encoder, norm_first=True, activation="gelu", bias=False),
        lambda m, x: m(x.transpose(0, 1).contiguous(), src_key_padding_mask=PADDING),
    ),
    "causal encoder": (
        partial(encoder, batch_first=True),
        lambda m, x: m(x, nn.Transformer.generate_square_subsequent_mask(9), is_causal=True),
    ),
}


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@each_format
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_runs_on_its_packed_weights(name, weights, never_thawed):
    build, call = LAYERS[name]
    model, x = build().eval(), torch.randn(3, 9, 50)
    frozen, expected = fastmc.freeze(model, weights=weights), call(model, x)
    assert packed_names(frozen) == {name for name, x in model.named_parameters() if x.dim() == 2}
    never_thawed()
    for kernels in KERNELS.values():
        with kernels():
            assert_near(call(frozen, x), expected, weights)


def test_an_encoder_layer_is_one_native_call():
    launcher, frozen = backends.launcher("cpu", "encoder_layer"), fastmc.freeze(encoder(batch_first=True))
    with mock.patch.object(launcher, "forward", wraps=launcher.forward) as forward:
        frozen(torch.randn(3, 9, 50), src_key_padding_mask=PADDING)
        assert forward.call_count == 2
        frozen.layers[0].linear1.register_forward_hook(lambda module, args, y: y * 0)
        frozen(torch.randn(3, 9, 50))
        assert forward.call_count == 2


@pytest.mark.filterwarnings("ignore:fastmc")
@pytest.mark.parametrize("name", ["lstm", "encoder"])
def test_a_change_after_some_calls_is_seen_at_the_next(name, monkeypatch):
    build, call = LAYERS[name]
    model, x = build().eval(), torch.randn(3, 9, 50)
    frozen, other = fastmc.freeze(model), build().state_dict()
    changes = [lambda m: m.load_state_dict(other), lambda m: list(m.parameters())[-1].data.add_(1)]
    if name == "lstm":
        changes += [
            lambda m: setattr(m, "batch_first", True),
            lambda m: setattr(m, "permute_hidden", lambda hx, _: hx[::-1]),
        ]
    else:
        changes += [
            lambda m: setattr(m.layers[1].norm1, "eps", 1.0),
            lambda m: setattr(m.layers[0], "norm_first", True),
        ]
    for change in changes:
        for _ in range(3):
            call(frozen, x)
        change(frozen), change(model)
        assert_near(call(frozen, x), call(model, x))
    before = call(frozen, x)
    monkeypatch.setattr(F, "layer_norm", lambda x, *_: x)
    assert name == "lstm" or not call(frozen, x).allclose(before)


@each_format
@pytest.mark.parametrize("kernels", KERNELS)
def test_linear_layers_of_any_size_and_a_row_that_depends_on_no_other(weights, kernels):
    for inputs, outputs, rows in (1, 1, 1), (3, 17, 2), (67, 130, 7), (130, 83, 29), (33, 300, 205):
        linear, x = nn.Linear(inputs, outputs), torch.randn(rows, inputs)
        x[1::3, 0] *= 1000
        frozen = fastmc.freeze(linear, weights=weights)
        with KERNELS[kernels]():
            got = frozen(x)
            assert_same_bits(got[-2:], torch.stack([frozen(row) for row in x[-2:]]))
        assert_near(got, linear(x), weights)


def test_int8_gives_the_same_sums_on_every_instruction_set():
    frozen, x = fastmc.freeze(nn.Linear(100, 40, bias=False), weights="int8"), torch.randn(20, 100)
    for kernels in KERNELS.values():
        expected = frozen(x)
        with kernels():
            assert_same_bits(frozen(x), expected)


@pytest.mark.parametrize("shape", [(8,), (0, 8), (2, 3, 8), (2, 3, 4, 8), (2, 1, 3, 2, 8)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_inputs_keep_their_dtype_and_may_have_any_rank_and_strides(shape, dtype):
    linear, x = nn.Linear(8, 5, dtype=dtype), torch.randn(shape[::-1], dtype=dtype).permute(*range(len(shape))[::-1])
    torch.testing.assert_close(fastmc.freeze(linear)(x), linear(x), rtol=0.02, atol=0.01)


def test_int8_survives_features_of_very_different_sizes():
    """As with a power spectrum, the small features have the large weights, or one entry is far larger."""
    linear, sizes = nn.Linear(40, 64), torch.logspace(0, -4, 40)
    linear.weight.div_(sizes)
    x = torch.randn(30, 40) * sizes
    assert_near(fastmc.freeze(linear, weights="int8")(x), linear(x), "int8")
    linear = nn.Linear(40, 64)
    x = torch.randn(30, 40) + 300 * F.one_hot(torch.tensor(0), 40)
    got, expected = (m(x) - x[:, :1] * m.weight[:, 0] for m in (fastmc.freeze(linear, weights="int8"), linear))
    assert_near(got, expected, "int8")


def test_in_int8_a_row_that_is_not_finite_spoils_only_itself():
    frozen, x = fastmc.freeze(nn.Linear(8, 8), weights="int8"), torch.randn(4, 8)
    x[0, 3], x[1, 2], x[2] = torch.nan, torch.inf, 0
    assert frozen(x).isnan().sum(1).tolist() == [8, 8, 0, 0]
    assert_same_bits(frozen(x)[2], frozen.bias.detach())


@each_format
def test_weights_are_read_as_their_rounded_values_and_written_only_by_loading(weights):
    first, second, x = nn.GRU(20, 20), nn.GRU(20, 20), torch.randn(5, 2, 20)
    frozen = fastmc.freeze(first, weights=weights)
    weight = next(frozen.parameters())
    assert (weight.device, weight.dtype, weight.shape) == (x.device, torch.float32, (60, 20))
    assert_near(torch.tensor(weight.tolist()), first.weight_ih_l0, weights)
    weight.data.zero_(), weight.detach().zero_(), first.weight_hh_l0.zero_()
    for write in weight.zero_, partial(weight.copy_, torch.ones(60, 20)), partial(nn.init.normal_, weight):
        with pytest.raises(RuntimeError, match=r"frozen weight.*load_state_dict"):
            write()
    assert {type(x) for x in frozen.state_dict().values()} == {torch.Tensor}
    first.load_state_dict(frozen.state_dict())
    assert_near(frozen(x), first(x), weights)
    for assign in False, True:
        frozen(x)
        second.reset_parameters()
        frozen.load_state_dict(second.state_dict(), assign=assign)
        assert_same_bits(frozen(x), fastmc.freeze(second, weights=weights)(x))
    with pytest.raises(RuntimeError, match="size mismatch"):
        frozen.load_state_dict(nn.GRU(3, 20).state_dict())


@each_format
def test_copies_pickles_and_moves(weights):
    frozen, x = (
        fastmc.freeze(nn.ModuleList([nn.LSTM(9, 20), fastmc.nn.EpisodicMemory(20)]), weights=weights),
        torch.randn(5, 2, 9),
    )

    def run(model):
        return model[1](y := model[0](x)[0], y[:, 0])[0]

    expected, file = run(frozen), io.BytesIO()
    torch.save(frozen, file)
    for other in (
        copy.deepcopy(frozen),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
        frozen.to("cpu").float(),
    ):
        assert packed_names(other) == packed_names(frozen) != set()
        assert_same_bits(run(other), expected)
    assert_near(run(fastmc.freeze(frozen)), expected, weights)
    assert not packed_names(frozen.double())


def test_the_model_is_unchanged_and_shares_nothing_with_its_copy():
    model = nn.ModuleDict({"embedding": nn.Embedding(9, 4), "rnn": nn.LSTM(4, 4), "head": nn.Linear(4, 9)})
    model["head"].weight, model.listed = model["embedding"].weight, [model["rnn"].bias_ih_l0]
    frozen = fastmc.freeze(model, exclude="rnn")
    assert packed_names(frozen) == {"head.weight"}
    assert (model.training, frozen.training, type(frozen["rnn"])) == (True, False, nn.LSTM)
    assert all(x.requires_grad for x in model.parameters())
    assert frozen.listed[0] is frozen["rnn"].bias_ih_l0
    assert {x.data_ptr() for x in model.parameters()}.isdisjoint(x.data_ptr() for x in frozen.parameters())


def test_a_layer_with_the_users_code_is_left_as_it_is():
    class Scaled(nn.Linear):
        def forward(self, x):
            return x @ self.weight.T * 2

    model = nn.Sequential(Scaled(4, 4), nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].register_forward_hook(lambda module, args, y: y + 1)
    with torch.enable_grad():
        prune.l1_unstructured(model[2], "weight", 0.5)
    nn.utils.parametrizations.weight_norm(model[3])
    frozen, x = fastmc.freeze(model), torch.randn(3, 4)
    assert packed_names(frozen) == {"4.weight"}
    assert_near(frozen(x), model(x))


def test_an_earlier_patch_keeps_its_options(never_thawed):
    model, x, padding = encoder().eval(), torch.randn(9, 3, 50), ~holes(3, 9)
    fastmc.patch(model, skip_padding=True)
    frozen = fastmc.freeze(model)
    never_thawed()
    assert not frozen(x, src_key_padding_mask=padding)[padding.T].any()
    assert_near(frozen(x, src_key_padding_mask=padding), model(x, src_key_padding_mask=padding))


@pytest.mark.parametrize(
    "build", [partial(nn.GRU, 8, 8), partial(nn.Linear, 8, 8), partial(nn.TransformerEncoderLayer, 8, 2, 8)]
)
def test_a_backward_pass_is_refused(build):
    frozen, x = fastmc.freeze(build()), torch.randn(5, 2, 8)
    with torch.enable_grad():
        assert not tree_leaves(frozen(x))[0].requires_grad
        output = tree_leaves(frozen(x.requires_grad_()))[0]
        with pytest.raises(RuntimeError, match="frozen layer has no backward pass"):
            output.sum().backward()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", ["torch", "compile", "trace", "autocast", "flops"])
def test_other_ways_to_run_it_give_the_same_numbers(way, never_thawed):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.head = nn.GRU(8, 8), nn.Linear(8, 3)

        def forward(self, x):
            return self.head(self.rnn(x)[0])

    frozen, x = fastmc.freeze(Model()), torch.randn(5, 2, 8)
    expected, run = frozen(x), frozen
    if way in ("compile", "autocast"):
        never_thawed()
    if way in ("compile", "trace"):
        run = torch.compile(frozen, backend="aot_eager") if way == "compile" else torch.jit.trace(frozen, x[:3])
    modes = {"torch": fastmc.use_backend("torch"), "flops": FlopCounterMode(display=False)}
    with modes.get(way, torch.autocast("cpu", enabled=way == "autocast")):
        assert_near(run(x).float(), expected, "bfloat16" if way == "autocast" else "float32")


def test_threads_share_one_model():
    frozen, x = fastmc.freeze(nn.LSTM(32, 300), weights="int8"), torch.randn(20, 6, 32)
    with ThreadPoolExecutor(6) as pool:
        alone = list(pool.map(lambda sample: frozen(sample)[0], x.split(1, 1)))
    assert_same_bits(torch.cat(alone, 1), frozen(x)[0])


def test_errors_name_their_cause():
    def linear(value):
        return nn.Sequential(nn.utils.skip_init(nn.Linear, 2, 2).apply(lambda m: m.weight.fill_(value)))

    for error, message, model, options in [
        (TypeError, "model is a dict", {}, {}),
        (ValueError, "weights is 'int4'", nn.Linear(2, 2), {"weights": "int4"}),
        (ValueError, "weight is on meta", nn.Linear(2, 2, device="meta"), {}),
        (ValueError, "weight is lazy", nn.LazyLinear(2), {}),
        (TypeError, "torch.float64", nn.Linear(2, 2).double(), {}),
        (ValueError, "0.weight holds NaN or infinity", linear(torch.nan), {}),
        (ValueError, "too large for float16", linear(1e6), {"weights": "float16"}),
    ]:
        with pytest.raises(error, match=message):
            fastmc.freeze(model, **options)
    with pytest.raises(ValueError, match=r"input has shape \(3,\)"):
        fastmc.freeze(nn.Linear(2, 2))(torch.ones(3))
    with pytest.warns(UserWarning, match="no weight that it can pack"):
        fastmc.freeze(nn.Conv1d(2, 2, 1))
