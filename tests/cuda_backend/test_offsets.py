"""`varlen_attn` in each kernel: how tiles find their samples, and what wrong offsets do."""

import random

import pytest
import torch
from torch import randn
from torch.profiler import ProfilerActivity, profile

from fastmc import masked_attention, varlen_attn
from tests.cuda_backend.test_kernels import each_arithmetic, each_order, roles
from tests.emulator.device import SM_75
from tests.ops.checking import agrees, assert_same_bits, evaluate, is_float, upstream
from tests.ops.test_varlen_attn import operands


@each_order
@each_arithmetic
@pytest.mark.parametrize(("width", "window"), [(32, (-1, -1)), (64, (-1, 0)), (128, (20, 3)), (256, (5, -1))], ids=str)
def test_every_tiling_over_uneven_samples(emulate, emulator, width, window, dtype, reverse):
    args = operands([3, 0, 66, 1, 4, 17], [5, 2, 70, 1, 0, 9], kv_heads=1, width=width)
    agrees(
        emulate(reverse=reverse), varlen_attn, *args, window_size=window, enable_gqa=True, dropout_p=0.1, dtype=dtype
    )
    assert roles(emulator) == {"forward", "query_grad", "key_grad"}


def test_long_samples_take_tall_tiles(emulate, emulator):
    args = operands([900, 130], [140, 900], 1, 1, 64)
    agrees(emulate(multiprocessors=1), varlen_attn, *args, dropout_p=0.1, dtype=torch.float16)
    assert roles(emulator) == {"tall_forward", "tall_query_grad", "tall_key_grad"}


@each_arithmetic
@pytest.mark.parametrize(
    ("queries", "keys", "merges"), [([1, 1, 0, 1], [9, 0, 3, 70], False), ([7, 2, 0, 1], [20, 530, 4, 1], True)]
)
def test_decoding(emulate, emulator, queries, keys, merges, dtype):
    options = {"window_size": (400, 0), "enable_gqa": True, "dropout_p": 0.1}
    agrees(emulate(), varlen_attn, *operands(queries, keys, 6, 2), **options, dtype=dtype)
    assert roles(emulator) == {"decode", "query_grad", "key_grad", *["merge"] * merges}


def test_sm_75(emulate):
    agrees(emulate(**SM_75), varlen_attn, *operands([3, 70], [40, 9]), window_size=(8, 8), dtype=torch.float16)


def test_offsets_of_either_dtype_and_any_stride(emulate):
    emulate()
    *tensors, queries, keys, max_q, max_k = operands([3, 9, 1], [5, 2, 8])
    spread = queries.long().repeat_interleave(3)[1::3], keys.repeat_interleave(2)[::2]
    got, expected = (evaluate(varlen_attn, [*tensors, *x, max_q, max_k], {}) for x in (spread, (queries, keys)))
    assert_same_bits(got, expected)


def attend(tensors, grad, *rest, **options):
    """Return the output and the three gradients."""
    tensors = [x.detach().requires_grad_() for x in tensors]
    output = varlen_attn(*tensors, *rest, **options)
    return [output.detach(), *torch.autograd.grad(output, tensors, grad)]


@each_arithmetic
@pytest.mark.parametrize("rows", [2, 20], ids=["decoding", "tiled"])
def test_nan_in_one_sample_reaches_no_other(emulate, rows, dtype):
    emulate()
    query, key, value, *rest = operands([rows] * 3, [rows] * 3)
    query, key, value = (x.to(dtype) for x in (query, key, value))
    others, grad = (torch.arange(3 * rows) // rows != 1)[:, None, None], upstream(query)
    got = attend([x.where(others, torch.nan) for x in (query, key, value)], grad.where(others, torch.nan), *rest)
    for poisoned, clean in zip(got, attend([query, key, value], grad, *rest), strict=True):
        assert_same_bits(poisoned.where(others, 0), clean.where(others, 0))


@each_arithmetic
@pytest.mark.parametrize("max_q", [0, 2, 20], ids=["none", "decoding", "tiled"])
def test_rows_outside_the_samples_or_beyond_their_limit_are_padding(emulate, max_q, dtype):
    emulate()
    tensors = [randn(rows, 2, 8).to(dtype) for rows in (160, 200, 200)]
    grad, max_k = upstream(tensors[0]), 30
    starts = torch.tensor([3, 4, 90]), torch.tensor([70, 80, 2**40])
    got = attend(tensors, grad, *starts, max_q, max_k, window_size=(25, 0))

    queries, keys = [*range(3, 4 + max_q)] if max_q else [], [*range(70, 80), *range(80, 80 + max_k)]
    real = [x[rows] for x, rows in zip(tensors, (queries, keys, keys), strict=True)]
    lengths = torch.tensor([0, min(max_q, 1), len(queries)]), torch.tensor([0, 10, len(keys)])
    expected = attend(real, grad[queries], *lengths, max_q, max_k, window_size=(25, 0))
    for ours, theirs, rows in zip(got, expected, (queries, queries, keys, keys), strict=True):
        assert_same_bits(ours[rows], theirs)
        ours[rows] = 0
        assert not ours.any()


@pytest.mark.parametrize("seed", range(12))
def test_any_offsets_give_finite_and_repeatable_results(emulate, emulator, seed):
    """Fresh tensors hold NaN, and a row with two writers would depend on the order of the blocks."""
    emulate()
    choose, dtype = random.Random(seed), [torch.int32, torch.int64][seed % 2]
    tensors = [randn(rows, 1, 8).half() for rows in (70, 300, 300)]
    extremes, count = [torch.iinfo(dtype).min, -1, torch.iinfo(dtype).max], choose.randint(1, 9)
    starts = [
        torch.tensor([choose.choice([*choose.sample(range(rows), 9), *extremes]) for _ in range(count)], dtype=dtype)
        for rows in (70, 300)
    ]
    args = [*tensors, *starts, [1, 7, 70][seed % 3], choose.choice([40, 300])]
    outputs, grads = evaluate(varlen_attn, args, {"dropout_p": 0.1})
    assert all(x.isfinite().all() for x in outputs + grads)
    emulator.reset(reverse=True)
    assert_same_bits(evaluate(varlen_attn, args, {"dropout_p": 0.1}), (outputs, grads))


def test_work_and_memory_follow_the_real_rows(emulate, emulator):
    emulate()
    lengths = [256, *[1] * 20]
    args = [x.half() if is_float(x) else x for x in operands(lengths, lengths, 1, 1, 8)]
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        evaluate(varlen_attn, args, {})
    assert (
        0 < max(event.cpu_memory_usage for event in profiler.events() if "empty" in event.name) <= sum(lengths) * 8 * 4
    )
    launches = emulator.launches()
    assert len(launches) == 3
    assert all(launch.blocks <= sum(lengths) // 64 + len(lengths) + 2 for launch in launches)

    def alone(length):
        emulator.reset()
        evaluate(masked_attention, [randn(1, 1, length, 8).half() for _ in range(3)], {})
        return emulator.launches()[-1].mma_count

    assert launches[-1].mma_count == alone(256) + 20 * alone(1)
