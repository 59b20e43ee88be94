"""Tests that the ops work with CUDA streams, graph capture, autocast and several devices."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

from fastmc import backends
from fastmc.runtime import choosing
from tests.ops.checking import assert_same_bits, evaluate, on
from tests.ops.examples import example

pytestmark = pytest.mark.parametrize("op", [*backends.triton.OPS, *backends.cuda.OPS])
each_arithmetic = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])


def call_on(card, op, dtype=torch.float32, batch=5):
    return on(card, *example(op, batch, 70, 30, 64), dtype=dtype)


def train(function, args, options):
    """Return the outputs and the gradients. Nothing is copied from the host, so a graph can capture this."""
    args = [x.detach().requires_grad_() for x in args]
    outputs = tree_leaves(function(*args, **options))
    grads = torch.autograd.grad(outputs, args, [y.detach().cos() for y in outputs])
    return [*(y.detach() for y in outputs), *grads]


def test_the_kernels_pass_their_trial(card, op):
    """The target has turned deterministic algorithms on, so kernels that are right serve without being timed."""
    function, args, options = call_on(card, op)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choosing.request, "name", "")
        train(function, args, options)
        card.launches.clear()
        train(function, args, options)
    assert card.launches[op, "backward"] == 1


@each_arithmetic
def test_runs_on_the_current_stream(card, op, dtype):
    function, args, options = call_on(card, op, dtype)
    expected = train(function, args, options)
    late, stream = [torch.full_like(x, torch.nan) for x in args], torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        train(function, late, options)  # a warm-up, so that the stream's allocations happen before the test
        torch.cuda._sleep(500_000_000)  # a kernel on any other stream would overtake the copies, and read NaN
        for buffer, x in zip(late, args, strict=True):
            buffer.copy_(x)
        got = train(function, late, options)
    stream.synchronize()
    torch.testing.assert_close(got, expected)


@each_arithmetic
def test_graph_replays_with_new_values_and_masks(card, op, dtype):
    function, args, options = call_on(card, op, dtype)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        train(function, args, options)
    with torch.cuda.graph(graph, stream=stream):
        captured = train(function, args, options)
    for _ in range(2):
        _, *fresh = call_on(card, op, dtype)
        tree_map(torch.Tensor.copy_, [args, options], fresh)
        graph.replay()
        torch.testing.assert_close(captured, train(function, *fresh))


@pytest.mark.parametrize("form", ["flags", "lengths"])
def test_never_waits_for_the_card(card, op, form):
    function, args, masks = call_on(card, op)
    masks = masks if form == "flags" else {name: mask.sum(1) for name, mask in masks.items()}
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = train(function, args, masks)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(x.isfinite().all() for x in results)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bfloat16", "float16"])
def test_autocast(card, op, dtype):
    function, args, options = call_on(card, op)
    args = [x.to(dtype).float() for x in args]  # so that the cast changes no comparison
    with torch.autocast("cuda", dtype):
        outputs, grads = evaluate(function, args, options)
    assert {y.dtype for y in outputs} == {dtype}
    assert {grad.dtype for grad in grads} == {torch.float32}
    for got, want in zip([*outputs, *grads], tree_leaves(evaluate(function, args, options)), strict=True):
        scale = max(1.0, float(want.abs().max()))
        torch.testing.assert_close(got.float(), want, rtol=0, atol=16 * torch.finfo(dtype).eps * scale)


@each_arithmetic
def test_a_full_card_gives_the_same_bits_every_time(card, op, dtype):
    function, args, options = call_on(card, op, dtype, batch=700)
    first = train(function, args, options)
    for _ in range(10):
        assert_same_bits(train(function, args, options), first)


def test_tf32_is_close_when_allowed(card, op):
    function, args, options = call_on(card, op)
    expected = tree_leaves(function(*args, **options))
    setting = torch.backends.cuda.matmul
    previous, setting.fp32_precision = setting.fp32_precision, "tf32"
    try:
        got = train(function, args, options)
    finally:
        setting.fp32_precision = previous
    torch.testing.assert_close(got[: len(expected)], expected, rtol=0.03, atol=0.03)
    assert all(x.isfinite().all() for x in got)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
def test_runs_on_the_tensors_device(card, op):
    function, args, options = call_on(card, op)
    got = train(function, *tree_map(lambda x: x.to("cuda:1"), (args, options)))
    assert torch.cuda.current_device() == 0
    torch.testing.assert_close(got, train(function, args, options), check_device=False, rtol=1e-4, atol=1e-4)
