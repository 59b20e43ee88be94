"""Products in bfloat16, on the processor's matrix unit and on the imitation of AMX. The op tests also run on both."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fastmc
from fastmc.backends import cpu
from fastmc.backends.calls import MaskedAttention, TrilinearSimilarity
from fastmc.ops.recurrent import recurrent
from fastmc.runtime import choosing
from tests.ops.checking import agrees, evaluate, holes
from tests.ops.examples import OPS, example, run_layer
from tests.targets import Target
from tests.targets.cpu import instruction_set, matrix_unit, matrix_units

native = cpu.module()


@contextmanager
def precision(name):
    torch.set_float32_matmul_precision(name)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


@contextmanager
def expecting_products(are_expected=True):
    before = native.counted_products()
    yield
    assert (native.counted_products() > before) == are_expected


@pytest.fixture(params=matrix_units())
def unit(request):
    with Target(request.param, "cpu", prepare=partial(matrix_unit, request.param)).active() as target:
        yield target


def relative_errors(function, args, options):
    wide = torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, (args, options)
    )
    with fastmc.use_backend("reference"):
        outputs, grads = evaluate(function, *wide)
    got_outputs, got_grads = evaluate(function, args, options)
    flat = [torch.cat([x.flatten() for x in group]) for group in (got_outputs, outputs, got_grads, grads)]
    return [float((x - y).norm() / y.norm()) for x, y in (flat[:2], flat[2:])]


@pytest.mark.parametrize("op", OPS)
def test_both_passes_of_a_bfloat16_call_use_the_unit(unit, op):
    function, args, options = example(op, long=40, short=35, width=48)
    args = [x.bfloat16().requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x for x in args]
    with expecting_products():
        output = torch.utils._pytree.tree_leaves(function(*args, **options))[0]
    with expecting_products():
        output.sum().backward()


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(("name", "bound"), [("highest", 2e-6), ("high", 5e-5), ("medium", 2e-2)])
def test_float32_is_rounded_only_as_far_as_the_setting_allows(unit, op, name, bound):
    rounds = name == "medium" or (name == "high" and unit.name != "avx512_bf16")
    with precision(name), expecting_products(rounds):
        assert max(relative_errors(*example(op, long=40, short=35, width=48))) < bound


def test_the_setting_is_read_afresh_for_a_call_that_has_a_plan(unit):
    x = torch.randn(1, 2, 40, 16)
    for name in ["highest"] * 3 + ["medium", "highest"]:
        with precision(name), expecting_products(name == "medium"):
            fastmc.masked_attention(x, x, x)


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"window_size": (75, 9)}, {"dropout_p": 0.3}])
def test_attention_over_several_blocks_of_keys(unit, options):
    query, key, value = torch.randn(3, 2, 310, 40), torch.randn(3, 1, 333, 40), torch.randn(3, 1, 333, 23)
    masks = {"key_mask": holes(3, 333), "enable_gqa": True}
    agrees(unit, fastmc.masked_attention, query, key, value, dtype=torch.bfloat16, **masks, **options)


def test_a_wide_lstm_with_many_rows(unit):
    weights = torch.nn.LSTM(75, 130, bidirectional=True).parameters()
    agrees(unit, run_layer, torch.randn(37, 9, 75), *weights, mask=holes(37, 9), dtype=torch.bfloat16)


def test_three_terms_keep_infinity_and_the_largest_floats():
    """An RNN with a ReLU shows its first product as it is."""
    rnn = fastmc.nn.RNN(3, 3, nonlinearity="relu", bias=False)
    rnn.weight_ih_l0.data.copy_(torch.tensor([[1.0, 1, 1], [1 - 2**-12, 1, 1], [1 + 2**-12, 1, 1]]) / 2)
    x = torch.tensor([[[torch.inf, 1, 2], [torch.finfo().max, 1, 2], [torch.nan, 1, 2]]])
    with matrix_unit("amx_in_software"), precision("high"), expecting_products():
        got = rnn(x)[0]
    torch.testing.assert_close(got, F.linear(x, rnn.weight_ih_l0), rtol=2e-5, atol=0, equal_nan=True)


def test_autocast_rounds_the_products_of_a_gru_whose_results_are_float32(unit):
    with torch.autocast("cpu"), expecting_products():
        assert fastmc.nn.GRU(20, 20)(torch.randn(3, 2, 20))[0].dtype == torch.float32


def test_an_older_instruction_set_uses_no_unit():
    with instruction_set("baseline"):
        assert native.matrix_unit() == "none"
        assert not native.rounds_recurrence(64, 512)


@pytest.mark.parametrize(
    ("may_use_amx", "batch", "length", "expected"),
    [(True, 32, 1024, "cpu"), (True, 16, 512, "torch"), (False, 32, 1024, "torch"), (True, 2, 64, "cpu")],
)
def test_on_amx_torch_gets_the_bfloat16_calls_that_we_would_run_in_float32(may_use_amx, batch, length, expected):
    """A refused permission and an older compiler both leave us without the unit."""
    x, weights = torch.empty(batch, 2, 8).bfloat16(), tuple(torch.nn.LSTM(8, 256).bfloat16().parameters())
    lstm, _ = recurrent.record.build(
        x, *[None] * 5, 0, weights, False, "LSTM", 8, 256, 0, 1, False, True, 0.0, False, True
    )
    attention = MaskedAttention(*[torch.empty(1, 1, length, 8).bfloat16()] * 3, *[None] * 4, 0.0, 1.0, "none", False)
    rules = {
        "rounds_recurrence": lambda batch, _: may_use_amx and batch >= 32,
        "rounds_attention": lambda length, _: may_use_amx and length >= 1024,
    }
    with mock.patch.multiple(native, PROCESSOR_HAS_AMX=True, **rules):
        assert (
            choosing.choose("recurrent", lstm).backend
            == choosing.choose("masked_attention", attention).backend
            == expected
        )
        rows = torch.empty(1, length, 64).bfloat16()
        similarity = TrilinearSimilarity(rows, rows, torch.empty(192), None)
        assert choosing.choose("trilinear_similarity", similarity).backend == ("cpu" if length < 128 else "torch")
        assert choosing.choose("recurrent", lstm._replace(mask=torch.ones(batch, 2, dtype=torch.bool))).backend == "cpu"


@pytest.mark.parametrize("layout", ["contiguous", "odd width", "odd offset", "strided"])
def test_the_similarity_reads_a_bfloat16_context_in_any_layout(unit, layout):
    width = 65 if layout == "odd width" else 64
    block = torch.randn(2, 70, 132).bfloat16()
    views = {"odd offset": block[..., 1:65], "strided": block[..., :128:2]}
    context = views.get(layout, block[..., :width].contiguous())
    args = context, torch.randn(2, 9, width).bfloat16(), torch.randn(3 * width).bfloat16()
    with expecting_products():
        got = fastmc.trilinear_similarity(*args)
    with fastmc.use_backend("reference"):
        expected = fastmc.trilinear_similarity(*(x.double() for x in args))
    assert (got - expected).norm() < 6e-3 * expected.norm()
    assert got.equal(fastmc.trilinear_similarity(context.contiguous(), *args[1:]))
