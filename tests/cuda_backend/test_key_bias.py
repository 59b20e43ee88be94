"""The fast path for an attn_mask that is the same for every query. Tests recognise it by its skipping hidden keys."""

import pytest
import torch
from torch import randn

from fastmc import masked_attention
from tests.cuda_backend.test_kernels import each_arithmetic, each_order, roles
from tests.emulator.device import SM_75
from tests.ops.checking import agrees, assert_same_bits, each_dtype, evaluate, holes
from tests.ops.test_masked_attention import operands

each_kind = pytest.mark.parametrize("kind", ["bool", "same dtype", "float32"])


def per_key(kind, dtype, *shape):
    """Return a mask that hides a third of the keys at random, and all of keys 64 to 127."""
    keep = torch.rand(shape) < 0.67
    keep[..., 64:128] = False
    return (
        keep
        if kind == "bool"
        else randn(shape).where(keep, -torch.inf).to(torch.float32 if kind == "float32" else dtype)
    )


def assert_same_as_the_full_mask(emulator, args, mask, **options):
    """Check that a per-key mask gives the full mask's bits with fewer loads. Return the roles that ran for it."""

    def run(mask):
        before = len(emulator.launches())
        results = evaluate(lambda *args: masked_attention(*args, mask, **options), args, {})
        return results, emulator.launches()[before:]

    got, launches = run(mask)
    roles_run = roles(emulator)
    expected, full_launches = run(mask.expand(*args[0].shape[:3], -1).contiguous())
    assert_same_bits(got, expected)
    assert launches[0].bytes_copied < full_launches[0].bytes_copied
    if args[0].dtype != torch.float32:
        # No kernel reserves shared memory for a tile of the mask.
        assert max(x.shared_bytes for x in launches) < max(x.shared_bytes for x in full_launches)
    return roles_run


@each_order
@each_dtype
@each_kind
@pytest.mark.parametrize("rows", [3, 70])
def test_a_per_key_mask_gives_the_bits_of_the_full_mask(emulate, emulator, rows, kind, dtype, reverse):
    emulate(reverse=reverse)
    args = [x.to(dtype) for x in operands(2, 2, rows, 150, 64, kv_heads=1)]
    options = {"key_mask": torch.rand(2, 150) < 0.8, "is_causal": True, "align": "bottom_right", "enable_gqa": True}
    ran = assert_same_as_the_full_mask(emulator, args, per_key(kind, dtype, 2, 1, 1, 150), dropout_p=0.2, **options)
    assert ran == {"decode" if rows == 3 else "forward", "query_grad", "key_grad"}


@each_arithmetic
@pytest.mark.parametrize("width", [32, 128, 256])
def test_a_per_key_mask_may_differ_between_the_heads_of_a_group(emulate, emulator, width, dtype):
    emulate()
    args = [x.to(dtype) for x in operands(1, 4, 20, 140, width, kv_heads=2)]
    mask = per_key("same dtype", dtype, 140, 4).T[:, None]  # the keys are not adjacent in memory
    assert_same_as_the_full_mask(emulator, args, mask, enable_gqa=True)


@each_dtype
@each_kind
def test_on_sm_75(emulate, emulator, kind, dtype):
    emulate(**SM_75)
    args, mask = [x.to(dtype) for x in operands(2, 1, 20, 140)], per_key(kind, dtype, 2, 1, 1, 140)
    mask[..., 0], mask[..., 1] = 1, False if kind == "bool" else -torch.inf
    expected = masked_attention(*args, mask.expand(2, 1, 20, 140).contiguous(), need_weights=True)
    args[2][:, :, 1] = torch.nan  # which would reach the output if it were loaded
    assert_same_bits(masked_attention(*args, mask, need_weights=True), expected)
    assert {arithmetic for arithmetic, _ in emulator.kernels_run()} == {"fma"}


@each_arithmetic
@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("mask_heads", [1, 4])
def test_the_masks_gradient_and_a_split_cache(emulate, emulator, mask_heads, rows, dtype):
    mask = per_key("float32", dtype, 3, mask_heads, 1, 300)
    mask[2] = -torch.inf
    args = *operands(3, 4, rows, 300, kv_heads=2), mask
    agrees(emulate(), masked_attention, *args, key_mask=holes(3, 300), enable_gqa=True, dtype=dtype)
    assert ("merge" in roles(emulator)) == (rows == 1)


@each_order
@pytest.mark.parametrize("kind", ["bool", "same dtype"])
def test_a_per_key_mask_allows_tall_tiles(emulate, emulator, kind, reverse):
    mask = per_key(kind, torch.bfloat16, 1, 520)

    def attend(*args):
        return masked_attention(
            *args, mask if kind == "bool" else mask.to(args[0]), 0.1, True, key_mask=torch.tensor([500])
        )

    agrees(emulate(reverse=reverse, multiprocessors=1), attend, *operands(1, 1, 515, 520, 64), dtype=torch.bfloat16)
    assert roles(emulator) == {"tall_forward", "tall_query_grad", "tall_key_grad"}


@each_kind
@pytest.mark.parametrize("rows", [1, 64])
def test_hidden_keys_cost_what_padding_does(emulate, emulator, kind, rows):
    emulate()
    args, keep = [x.half() for x in operands(1, 1, rows, 256)], torch.arange(256)[None] // 64 == 2
    bias = torch.zeros(1, 256, dtype=torch.float32 if kind == "float32" else torch.float16).where(keep, -torch.inf)

    def work(**options):
        emulator.reset()
        evaluate(lambda *args: masked_attention(*args, **options), args, {})
        forward, query_grad, key_grad = emulator.launches()
        return (
            forward.bytes_copied,
            query_grad.bytes_copied,
            forward.mma_count,
            query_grad.mma_count,
            key_grad.mma_count,
        )

    assert work(attn_mask=keep if kind == "bool" else bias) == work(key_mask=keep)


@each_arithmetic
@pytest.mark.parametrize("rows", [1, 20])
def test_nan_in_the_bias_shows_unless_the_key_is_padding(emulate, dtype, rows):
    emulate()
    args, bias = [x.to(dtype) for x in operands(2, 1, rows, 40)], randn(40).index_fill(0, torch.tensor(30), torch.nan)
    output = masked_attention(*args, bias, key_mask=torch.tensor([40, 30]))
    assert output[0].isnan().all()
    assert output[1].isfinite().all()
