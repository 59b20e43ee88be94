"""Sizes that overflow 32-bit offsets or exceed the limits of a launch grid."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import fastmc
from tests.ops.checking import agrees, evaluate, on
from tests.ops.examples import OPS, example


@pytest.fixture
def room(target):
    if target.device == "cuda":
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < 16 << 30:
            pytest.skip("it needs 16 GiB of GPU memory")


def spread_out(x, dim):
    """A copy of `x` that reaches past 2^31 elements along `dim`, with a stride that fits 32 bits."""
    strides = list(x.contiguous().stride())
    strides[dim] = (2**31 // (x.shape[dim] - 1) + 1024) // 64 * 64
    elements = sum((size - 1) * stride for size, stride in zip(x.shape, strides, strict=True)) + 1
    untouched = torch.UntypedStorage(elements * x.itemsize, device=x.device)
    return x.new_empty(0).set_(untouched, 0, x.shape, strides).copy_(x)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dim", [0, -2], ids=["batch", "length"])
@pytest.mark.usefixtures("room")
def test_input_offsets_past_two_to_the_31(target, op, dim):
    function, args, options = on(target, *example(op, width=16), dtype=torch.bfloat16)
    far = [spread_out(x, dim) if x.dim() > 2 else x for x in args]
    torch.testing.assert_close(evaluate(function, far, options), evaluate(function, args, options))


def large_output_call(op):
    """One sample with 2^18 outputs and little arithmetic."""
    if op == "trilinear_similarity":
        return example(op, 1, 512, 512, 1)
    if op == "bi_attention":
        return fastmc.bi_attention, example(op, 1, 128, 1, 512).args, {}
    if op == "gated_gru":  # every step but the last is padding
        options = {"mask": torch.arange(2**14)[None] == 2**14 - 1, "return_states": True}
        return fastmc.gated_gru, example(op, 1, 2**14, 0, 16).args, options
    return fastmc.masked_attention, [torch.randn(1, 1, *size) for size in ((1024, 1), (2, 1), (2, 256))], {}


@pytest.mark.hardware
@pytest.mark.once
@pytest.mark.parametrize("op", ["trilinear_similarity", "bi_attention", "gated_gru", "masked_attention"])
@pytest.mark.usefixtures("room")
def test_output_offsets_past_two_to_the_31(target, op):
    function, args, options = on(target, *large_output_call(op), dtype=torch.bfloat16)

    def repeated(x):
        return x.expand(2**13 + 1, *x.shape[1:]) if torch.is_tensor(x) and x.dim() > 1 and len(x) == 1 else x

    got = tree_leaves(function(*map(repeated, args), **{name: repeated(x) for name, x in options.items()}))[0]
    assert got.numel() > 2**31
    expected = tree_leaves(function(*args, **options))[0]
    torch.testing.assert_close(got[[0, -1]], expected.expand(2, *expected.shape[1:]))


@pytest.mark.hardware
@pytest.mark.parametrize("op", OPS)
def test_batch_past_65535(target, op):
    function, args, options = example(op, batch=2**16 + 3, long=2, short=2, width=4)
    agrees(target, function, *args, **options)
