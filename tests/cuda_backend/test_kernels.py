"""The paths through the kernels that the shared op tests are too small, or too general, to reach."""

import bisect
import random
from functools import partial

import pytest
import torch
from torch import randn
from torch.utils._pytree import tree_map

import fastmc
from fastmc import masked_attention
from tests.emulator.device import SM_75
from tests.ops.checking import DTYPES, agrees, assert_same_bits, each_dtype, evaluate, holes, largest, moved, upstream
from tests.ops.test_common_rules import LAYOUTS
from tests.ops.test_masked_attention import operands

each_order = pytest.mark.parametrize("reverse", [False, True], ids=["ascending", "descending"])
each_arithmetic = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fma", "tensor-cores"])


def roles(emulator):
    return {role for _, role in emulator.kernels_run()}


@each_order
@each_dtype
@pytest.mark.parametrize("width", [32, 64, 128, 256])
def test_every_tiling_over_several_blocks_and_chunks(emulate, emulator, width, dtype, reverse):
    target = emulate(reverse=reverse)
    args = *operands(1, 2, 67, 70, width, width - 8, kv_heads=1), randn(67, 70), 0.1, True
    options = {"key_mask": torch.arange(70)[None] % 9 != 4, "align": "bottom_right", "enable_gqa": True}
    agrees(target, masked_attention, *args, **options, need_weights=True, dtype=dtype)
    assert roles(emulator) == {"forward", "query_grad", "key_grad"}


@each_order
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["float16", "bfloat16"])
@pytest.mark.parametrize("width", [64, 100])
def test_tall_tiles(emulate, emulator, width, dtype, reverse):
    target = emulate(reverse=reverse, multiprocessors=1)
    masks = {"key_mask": (torch.arange(530) % 50 != 7)[None], "query_mask": torch.tensor([300])}
    agrees(target, masked_attention, *operands(1, 1, 515, 530, width), None, 0.1, True, **masks, dtype=dtype)
    backward = {"tall_query_grad", "tall_key_grad"} if width == 64 else {"query_grad", "key_grad"}
    assert roles(emulator) == {"tall_forward", *backward}


@each_order
@each_dtype
@pytest.mark.parametrize("width", [32, 64, 128, 256])
def test_decoding_splits_a_long_cache(emulate, emulator, width, dtype, reverse):
    target = emulate(reverse=reverse)
    key_mask = torch.stack([torch.arange(530) >= 300, torch.arange(530) < 3])  # each leaves a split with no keys
    args = *operands(2, 3, 2, 530, width, kv_heads=1), torch.rand(2, 3, 2, 530) < 0.9, 0.1, True
    agrees(target, masked_attention, *args, key_mask=key_mask, align="bottom_right", enable_gqa=True, dtype=dtype)
    assert roles(emulator) == {"decode", "merge", "query_grad", "key_grad"}


@each_arithmetic
@pytest.mark.parametrize(("heads", "rows"), [(14, 3), (2, 16)])
def test_decoding_a_group_with_more_queries_than_a_tile(emulate, emulator, dtype, heads, rows):
    args = *operands(2, heads, rows, 260, 8, kv_heads=2), randn(heads, rows, 260), 0.2, True
    masks = {"key_mask": torch.tensor([260, 40]), "query_mask": torch.tensor([rows, 2])}
    agrees(emulate(), masked_attention, *args, **masks, align="bottom_right", enable_gqa=True, dtype=dtype)
    assert "decode" in roles(emulator)


@each_dtype
@pytest.mark.parametrize("width", [20, 64, 128, 256])
@pytest.mark.parametrize("rows", [2, 35])
def test_sm_75_runs_every_dtype_without_tensor_cores(emulate, emulator, dtype, width, rows):
    args = *operands(2, 1, rows, 40, width), randn(rows, 40), 0.1
    options = {"key_mask": torch.tensor([40, 9]), "need_weights": rows > 2}
    agrees(emulate(**SM_75), masked_attention, *args, **options, dtype=dtype)
    assert {arithmetic for arithmetic, _ in emulator.kernels_run()} == {"fma"}


@each_dtype
def test_a_single_key_gives_its_query_no_gradient(emulate, dtype):
    emulate()
    args = [x.to(dtype) for x in operands(2, 2, 30, 1, 64)]
    _, (query_grad, key_grad, value_grad) = evaluate(masked_attention, args, {"dropout_p": 0.3})
    assert not query_grad.any()
    assert not key_grad.any()
    assert value_grad.any()


@each_order
@each_dtype
@pytest.mark.parametrize("rows", [2, 70])
def test_values_far_from_zero_keep_the_gradients_within_the_bound(emulate, rows, dtype, reverse):
    query, key, value = operands(1, 1, rows, 150, 40)
    args = query, key + 100, value + 100, randn(rows, 150)
    agrees(emulate(reverse=reverse), masked_attention, *args, key_mask=torch.tensor([140]), dtype=dtype)


@each_dtype
def test_values_that_leave_zero_after_the_first_chunk_keep_the_gradients_within_the_bound(emulate, dtype):
    query, key, value = operands(1, 1, 70, 400, 40)
    is_late = torch.arange(400) >= 64
    args = query, key + 10, value + 100 * is_late[:, None] * randn(40)
    # The first chunk is visible, but has next to no weight.
    agrees(emulate(), partial(with_bias, torch.where(is_late, 0.0, -30.0)), *args, dtype=dtype)


def with_bias(bias, query, key, value):
    return masked_attention(query, key, value, bias.to(query.dtype))


@each_arithmetic
def test_dropout_is_exact_at_the_threshold(emulate, dtype):
    """The kernels shorten the hash, which could go wrong only where a weight's bits are near the threshold."""
    emulate()
    args = [torch.zeros(1, 1, length, 8, dtype=dtype) for length in (3, 70, 70)]

    def survivors(threshold):
        torch.manual_seed(1)
        return masked_attention(*args, dropout_p=threshold / 2**24, need_weights=True)[1][0, 0] != 0

    for row, key in [(0, 0), (1, 37), (2, 69)]:
        with fastmc.use_backend("reference"):
            first_dropped = bisect.bisect(range(2**24), False, lo=1, key=lambda n, at=(row, key): not survivors(n)[at])
            expected = survivors(first_dropped - 1), survivors(first_dropped)
        assert [bool(mask[row, key]) for mask in expected] == [True, False]
        assert_same_bits((survivors(first_dropped - 1), survivors(first_dropped)), expected)


@each_arithmetic
@pytest.mark.parametrize(("rows", "columns"), [(2, 300), (20, 30), (70, 140)])
def test_nan_in_any_padding_is_never_used(emulate, dtype, rows, columns):
    emulate()
    queries, keys = holes(3, rows)[2:], holes(3, columns)[2:]
    real_rows, real_columns = queries[:, None, :, None], keys[:, None, :, None]
    real_scores = real_rows & real_columns.mT
    tensors = [x.to(dtype) for x in (*operands(1, 1, rows, columns), randn(1, 1, rows, columns))]

    def run(junk):
        reals = real_rows, real_columns, real_columns, real_scores
        args = [x.where(real, junk).requires_grad_() for x, real in zip(tensors, reals, strict=True)]
        outputs = masked_attention(*args, key_mask=keys, query_mask=queries, need_weights=rows > 2)
        outputs = outputs if rows > 2 else (outputs,)
        grads = [upstream(y).where(real, junk) for y, real in zip(outputs, (real_rows, real_scores), strict=False)]
        return outputs, torch.autograd.grad(outputs, args, grads)

    assert_same_bits(run(torch.nan), run(1.0))


@each_arithmetic
@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("poisoned", range(3), ids=["query", "key", "value"])
def test_nan_in_real_data_shows(emulate, dtype, rows, poisoned):
    emulate()
    args = [x.to(dtype) for x in operands(2, 1, rows, 300)]
    args[poisoned][0, 0, -1, 3] = torch.nan
    output = masked_attention(*args)
    assert output[0, 0, -1, 3].isnan()
    assert output[1].isfinite().all()


@pytest.mark.parametrize("rows", [2, 9])
def test_lengths_out_of_range_are_clamped(emulate, rows):
    emulate()
    args = operands(rows=rows)

    def run(keys, queries):
        masks = {"key_mask": torch.tensor(keys), "query_mask": torch.tensor(queries)}
        return evaluate(masked_attention, args, {"is_causal": True, "align": "bottom_right", **masks})

    assert_same_bits(run([2**40 + 1, -3, 8], [99, 1, -(2**33)]), run([7, 0, 7], [rows, 1, 0]))


@pytest.mark.parametrize("far", range(3), ids=["batch", "head", "row"])
def test_offsets_are_64_bit(emulate, far):
    strides = [32, 16, 8, 1]
    strides[far] = 2**31 + 64
    # Only the pages that hold elements are ever touched.
    spread = torch.empty(2**31 + 128, dtype=torch.float16).as_strided((2, 2, 2, 8), strides)
    emulate()
    dense = randn(2, 2, 2, 8).half()
    spread.copy_(dense)
    for options in ({}, {"need_weights": True}):
        got, expected = (evaluate(masked_attention, [x, x, x, x[..., :2]], options) for x in (spread, dense))
        assert_same_bits(got, expected)


@pytest.mark.parametrize(("heads", "kv_heads"), [(0, 0), (0, 1)])
def test_no_heads(emulate, heads, kv_heads):
    args = randn(2, heads, 5, 8), randn(2, kv_heads, 6, 8), randn(2, kv_heads, 6, 8)
    agrees(emulate(), masked_attention, *args, enable_gqa=True)


def random_call(choose):
    batch, kv_heads, group = choose([1, 2]), choose([1, 2]), choose([1, 1, 3])
    rows, columns = choose([(1, 1), (1, 65), (4, 16), (3, 600), (5, 300), (17, 15), (33, 64), (65, 33), (20, 129)])
    width = choose([1, 8, 20, 32, 40, 64, 96, 160])

    def padding(length):
        left = torch.arange(length) >= torch.randint(length + 1, (batch, 1))
        return choose([None, None, torch.randint(length + 1, (batch,)), torch.rand(batch, length) < 0.5, left])

    def lay_out(x):
        return choose([x, x, LAYOUTS[choose(list(LAYOUTS))](x)])

    band = (torch.arange(columns) - torch.arange(rows)[:, None]).abs() < 10
    masks = band, torch.rand(batch, 1, rows, columns) < 0.6, randn(kv_heads * group, rows, columns), randn(1, columns)
    masks += (
        torch.rand(batch, kv_heads * group, 1, columns) < 0.6,
        randn(batch, 1, 1, columns).where(band[0], -torch.inf),
    )
    args = operands(batch, kv_heads * group, rows, columns, width, choose([width, 8, 33]), kv_heads)
    return [lay_out(x) for x in args], {
        "attn_mask": choose([None, lay_out(choose(masks))]),
        "dropout_p": choose([0.0, 0.3]),
        "is_causal": choose([False, True]),
        "scale": choose([None, None, -0.1, 0.0]),
        "enable_gqa": True,
        "key_mask": padding(columns),
        "query_mask": padding(rows),
        "align": choose(["top_left", "bottom_right"]),
        "need_weights": choose([False, False, True]),
        "window_size": choose([(-1, -1), (choose([-1, 1, 20, 300]), choose([-1, 0, 7]))]),
    }


@pytest.mark.parametrize("seed", range(150))
def test_random_combinations_of_options(emulate, seed):
    """Looks for faults of logic, with a bound that does not depend on how plain PyTorch happens to round."""
    target, dtype = emulate(reverse=seed % 2), DTYPES[seed % 3]
    torch.manual_seed(seed)
    call = tree_map(lambda x: moved(x, "cpu", dtype), random_call(random.Random(seed).choice))
    outputs, grads = evaluate(masked_attention, *call)
    assert target.launches["masked_attention", "backward"]
    with fastmc.use_backend("reference"):
        exact_outputs, exact_grads = evaluate(
            masked_attention, *tree_map(lambda x: moved(x, "cpu", torch.float64), call)
        )
    relative = 2e-5 if dtype == torch.float32 else 4 * torch.finfo(dtype).eps
    for got, exact in zip(outputs + grads, exact_outputs + exact_grads, strict=True):
        torch.testing.assert_close(got.double(), exact, rtol=0, atol=relative * max(1.0, largest(exact)))
