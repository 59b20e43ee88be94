"""Tests of the "torch" backend against the reference. They mostly use float64, so that rounding hides nothing."""

from itertools import product

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import fastmc
from tests.nn.comparing import needs_gpu
from tests.ops.checking import evaluate, holes, is_float, moved
from tests.ops.examples import MASKED_OPS, OPS, cell_weights, example, memory_weights, remember
from tests.ops.test_common_rules import fill_padding

each_op = pytest.mark.parametrize("op", OPS)
pytestmark = pytest.mark.filterwarnings("ignore:RNN module weights")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


def assert_matches_reference(device, function, args, options, dtype=torch.float64, tolerance=1e-10):
    """Compare outputs and gradients, and return the names of the operators that the "torch" backend ran."""
    inputs = tree_map(lambda x: moved(x, device, dtype), (args, options))
    with fastmc.use_backend("torch"), torch.profiler.profile() as profile:
        got = evaluate(function, *inputs)
    with fastmc.use_backend("reference"):
        expected = evaluate(function, *tree_map(lambda x: moved(x, device, torch.float64), inputs))
    assert all(y.dtype == dtype for y in got[0])
    for ours, truth in zip(tree_leaves(got), tree_leaves(expected), strict=True):
        scale = max(1.0, float(truth.abs().max())) if truth.numel() else 1.0
        torch.testing.assert_close(ours.double(), truth, rtol=0, atol=tolerance * scale)
    return {event.name for event in profile.events()}


@each_op
@pytest.mark.parametrize("sizes", [(4, 7, 5, 8), (0, 4, 3, 8), (2, 0, 3, 8), (2, 3, 0, 8), (1, 1, 1, 1)], ids=str)
@pytest.mark.parametrize("form", ["flags", "lengths", "none"])
def test_every_op_at_any_size(device, op, sizes, form):
    function, args, masks = example(op, *sizes)
    masks = {name: {"flags": mask, "lengths": mask.sum(1), "none": None}[form] for name, mask in masks.items()}
    assert_matches_reference(device, function, args, masks)


@pytest.mark.parametrize("op", MASKED_OPS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-3), (torch.bfloat16, 0.08)], ids=str)
def test_padding_reaches_nothing_in_the_dtypes_of_the_fused_kernels(device, op, dtype, tolerance):
    function, args, options = example(op, batch=4, width=16)
    options |= {"bi_attention": {"zero_padding": True}, "masked_attention": {"query_mask": holes(4, 7).flip(0)}}.get(
        op, {}
    )
    ran = assert_matches_reference(
        device, function, fill_padding(op, args, options, torch.nan), options, dtype, tolerance
    )
    kernel = {"masked_attention": "scaled_dot_product_attention", "recurrent": "lstm", "bi_attention": "baddbmm"}
    assert f"aten::{kernel.get(op, 'lerp')}" in ran


@pytest.mark.parametrize("mode", ["max", "coattention"])
def test_bi_attention_options(device, mode):
    function, args, masks = example("bi_attention", 4)
    for zero_padding, concat, apart in product((False, True), repeat=3):
        options = {"mode": mode, "zero_padding": zero_padding, "concat": concat, "need_weights": True}
        options |= {"score_context": args[0] * 2, "score_query": args[1] + 1} if apart else {}
        assert_matches_reference(device, function, args, masks | options)


@pytest.mark.parametrize("mode", ["dmn", "agru", "augru"])
def test_gated_gru_options(device, mode):
    args = [torch.randn(4, 6, 3), torch.rand(4, 6), *cell_weights(3, 5)]
    assert_matches_reference(
        device,
        fastmc.gated_gru,
        args,
        {"mask": holes(4, 6), "h0": torch.randn(4, 5), "mode": mode, "return_states": True},
    )
    assert_matches_reference(device, fastmc.gated_gru, args[:4], {"mode": mode})


def test_dmn_plus(device):
    assert_matches_reference(
        device, remember, [torch.randn(4, 6, 5), torch.randn(4, 5), *memory_weights(5, "dmn+")], {"mask": holes(4, 6)}
    )


@pytest.mark.parametrize("causal", [None, "top_left", "bottom_right"])
@pytest.mark.parametrize("rows", [1, 5, 7])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.bfloat16, 0.05)], ids=str)
def test_attention_under_every_mix_of_masks(device, causal, rows, dtype, tolerance):
    args = [torch.randn(3, 4, rows, 8), torch.randn(3, 2, 5, 8), torch.randn(3, 2, 5, 8)]
    hidden = torch.rand(3, 1, rows, 5) < 0.4
    hidden[0, :, 0] = True  # a query with nothing to attend to
    masks = None, ~hidden, torch.randn(3, 4, rows, 5).masked_fill(hidden, -torch.inf), torch.randn(5), ~hidden[..., :1]
    paddings = (
        {},
        {"key_mask": holes(3, 5)},
        {"key_mask": torch.tensor([5, 0, 2]), "query_mask": holes(3, rows).flip(0)},
    )
    for mask, padding, need_weights in product(masks, paddings, (False, True)):
        options = {"is_causal": bool(causal), "align": causal or "top_left", "need_weights": need_weights}
        assert_matches_reference(
            device, fastmc.masked_attention, [*args, mask], {**options, **padding, "enable_gqa": True}, dtype, tolerance
        )


@pytest.mark.parametrize("scale", [0.0, -0.5])
def test_attention_at_any_scale(device, scale):
    assert_matches_reference(
        device, fastmc.masked_attention, [*torch.randn(3, 2, 2, 5, 8)], {"is_causal": True, "scale": scale}
    )


def test_a_large_finite_bias_hides_nothing_in_half_precision():
    x = torch.randn(1, 1, 3, 8).half()
    with fastmc.use_backend("torch"):
        output = fastmc.masked_attention(x, x, x, torch.full((3, 3), -1e9))
    assert output.isfinite().all()
    assert output.any()


@pytest.mark.parametrize("probability", [0.5, 1.0])
def test_dropout_is_torch_s(probability):
    ones = torch.ones(4, 4, 64, 8)
    with fastmc.use_backend("torch"):
        output = fastmc.masked_attention(ones, ones, ones, dropout_p=probability)
    assert float(output.mean()) == pytest.approx(float(probability < 1), abs=0.02)
    assert bool(output.std() > 0.05) == (probability < 1)


def test_attention_stores_no_scores():
    x, sizes = torch.randn(2, 2, 256, 8, requires_grad=True), []
    with fastmc.use_backend("torch"), torch.autograd.graph.saved_tensors_hooks(lambda y: sizes.append(y.numel()), id):
        fastmc.masked_attention(x, x, x, is_causal=True)
    assert max(sizes) <= x.numel()


@each_op
def test_second_derivatives(op):
    function, args, options = example(op, 2, 3, 2, 2)
    args = [x.double().requires_grad_() for x in args]
    assert torch.autograd.gradgradcheck(lambda *args: function(*args, **options), args, fast_mode=True)


@pytest.mark.parametrize("op", MASKED_OPS)
def test_masks_may_be_changed_after_the_call(op):
    function, args, masks = example(op)
    with fastmc.use_backend("torch"):
        outputs = tree_leaves(function(*[x.requires_grad_() for x in args], **masks))
    loss = sum(y.sum() for y in outputs if is_float(y))
    expected = torch.autograd.grad(loss, args, retain_graph=True)
    tree_map(torch.Tensor.logical_not_, masks)
    torch.testing.assert_close(torch.autograd.grad(loss, args), expected)


@pytest.mark.parametrize("op", ["trilinear_similarity", "bi_attention", "masked_attention"])
def test_one_graph_serves_every_length(op):
    torch.compiler.reset()
    compiled = torch.compile(example(op).function, fullgraph=True, dynamic=True, backend="aot_eager")
    for long, short in ((7, 5), (9, 4)):
        function, args, options = example(op, long=long, short=short)
        if op == "masked_attention":
            args, options = [*args, torch.randn(short)], {**options, "is_causal": True, "align": "bottom_right"}
        with fastmc.use_backend("torch"), torch.compiler.set_stance("default" if long == 7 else "fail_on_recompile"):
            torch.testing.assert_close(evaluate(compiled, args, options), evaluate(function, args, options))
