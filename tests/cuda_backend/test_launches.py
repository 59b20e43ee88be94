"""Checks which kernels are launched, on which device and stream, and how much work and memory they take."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from fastmc import masked_attention
from fastmc.backends.cuda import runtime
from tests.ops.checking import evaluate
from tests.ops.test_masked_attention import operands


def halves(*sizes, **options):
    return [x.half() for x in operands(*sizes, **options)]


def work(emulator, args, **options):
    """Count the mma instructions and the bytes copied in a forward and a backward pass."""
    emulator.reset()
    evaluate(masked_attention, args, options)
    launches = emulator.launches()
    return sum(launch.mma_count for launch in launches), sum(launch.bytes_copied for launch in launches)


@pytest.mark.parametrize(
    ("dtype", "arithmetic"), [(torch.float32, "fma"), (torch.float16, "float16"), (torch.bfloat16, "bfloat16")]
)
def test_a_training_step_is_three_launches(emulate, emulator, dtype, arithmetic):
    emulate()
    options = {"is_causal": True, "key_mask": torch.tensor([50, 20]), "dropout_p": 0.1, "need_weights": True}
    evaluate(masked_attention, [x.to(dtype) for x in operands(2, 2, 50, 50, 64)], options)
    assert emulator.kernels_run() == [(arithmetic, role) for role in ("forward", "query_grad", "key_grad")]
    assert all((launch.mma_count > 0) == (dtype != torch.float32) for launch in emulator.launches())


def test_no_kernel_runs_for_unwanted_key_gradients(emulate, emulator):
    emulate()
    query, key, value = operands()
    masked_attention(query.requires_grad_(), key, value).sum().backward()
    assert [role for _, role in emulator.kernels_run()] == ["forward", "query_grad"]


@pytest.mark.parametrize(
    ("batch", "columns", "multiprocessors", "blocks"),
    [(3, 50, 84, [3]), (1, 2000, 84, [8, 4]), (1, 2000, 1, [4, 4]), (4, 600, 1, [4])],
)
def test_a_cache_is_split_if_long_and_the_device_has_room(emulate, emulator, batch, columns, multiprocessors, blocks):
    emulate(multiprocessors=multiprocessors)
    masked_attention(*halves(batch, 4, 1, columns, kv_heads=1), enable_gqa=True)
    assert [launch.blocks for launch in emulator.launches()] == blocks
    assert [role for _, role in emulator.kernels_run()] == ["decode", "merge"][: len(blocks)]


def test_decoding_reads_the_real_part_of_a_shared_cache_once(emulate, emulator):
    emulate()
    masked_attention(*halves(2, 8, 1, 200, 64, kv_heads=1), key_mask=torch.tensor([130, 5]), enable_gqa=True)
    [launch] = emulator.launches()
    assert launch.bytes_copied == (2 * 8 + 2 * (130 + 5)) * 64 * 2


def test_padding_costs_nothing(emulate, emulator):
    emulate()
    args, lengths = halves(1, 1, 256, 256), torch.tensor([64])
    flags = torch.arange(256)[None] // 64 == 2
    unpadded = work(emulator, [x[:, :, :64] for x in args])
    assert work(emulator, args, key_mask=lengths, query_mask=lengths) == unpadded
    assert work(emulator, args, key_mask=flags, query_mask=flags)[0] == unpadded[0]


def test_hidden_tiles_are_not_multiplied(emulate, emulator):
    emulate()
    args, tile = halves(1, 1, 256, 256), torch.arange(256) // 64
    full, _ = work(emulator, args)
    assert work(emulator, args, is_causal=True)[0] == full * 10 // 16
    assert work(emulator, args, attn_mask=tile[:, None] == tile)[0] == full * 4 // 16


@pytest.mark.parametrize(("offset", "passes"), [(0, 1), (1, 1), (100, 2)])
def test_only_values_far_from_zero_cost_a_second_pass(emulate, emulator, offset, passes):
    emulate()
    query, key, value = halves(1, 2, 64, 256, 64)
    work(emulator, [4 * query, key, value + offset])
    forward, query_grad, _ = emulator.launches()
    assert query_grad.mma_count * 2 == forward.mma_count * 3 * passes


@pytest.mark.parametrize("mask", [None, torch.zeros(1, 512)], ids=["plain", "per-key"])
@pytest.mark.parametrize(
    ("width", "rows", "multiprocessors", "fitting"),
    [
        (32, 512, 84, {"forward", "query_grad", "key_grad"}),
        (64, 512, 84, {"forward", "query_grad", "key_grad"}),
        (64, 512, 1, {"tall_forward", "tall_query_grad", "tall_key_grad"}),
        (64, 1, 84, {"decode"}),
        (128, 64, 84, {"forward"}),
    ],
)
def test_two_blocks_fit_a_multiprocessor_of_sm_86(emulate, emulator, width, rows, multiprocessors, fitting, mask):
    """It has 100 KB of shared memory, less 1 KB for each block, and enough registers for any 256 threads."""
    emulate(multiprocessors=multiprocessors)
    options = {"dropout_p": 0.1, "key_mask": torch.tensor([1])}
    evaluate(lambda *args: masked_attention(*args, mask, **options), halves(1, 1, rows, 512, width), {})
    launches = zip(emulator.kernels_run(), emulator.launches(), strict=True)
    assert fitting <= {role for (_, role), x in launches if 2 * (x.shared_bytes + 1024) <= 102400 and x.threads <= 128}


@pytest.mark.parametrize("width", [32, 64, 128, 256])
@pytest.mark.parametrize("rows", [1, 20])
def test_the_swizzle_leaves_ldmatrix_no_bank_conflict(emulate, emulator, width, rows):
    emulate()
    before = emulator.library.emulator_bank_conflicts()
    assert work(emulator, halves(1, 1, rows, 70, width))[0] > 0
    assert emulator.library.emulator_bank_conflicts() == before


def test_shared_memory_is_reserved_once(emulate, emulator):
    emulate()
    args = halves(width=256)
    evaluate(masked_attention, args, {})
    reservations = emulator.library.emulator_opt_in_count()
    evaluate(masked_attention, args, {})
    assert all(launch.shared_bytes > 48 * 1024 for launch in emulator.launches())
    assert emulator.library.emulator_opt_in_count() == reservations


def test_nothing_the_size_of_the_scores_is_allocated(emulate):
    emulate()
    args = halves(1, 1, 300, 300, 8)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        evaluate(masked_attention, args, {"is_causal": True, "dropout_p": 0.1})
    assert 0 < max(event.cpu_memory_usage for event in profiler.events() if "empty" in event.name) < 300 * 300


def test_launches_go_to_the_tensors_device_and_its_stream(emulate, emulator):
    emulate(device_count=2)
    guard = mock.Mock(return_value=nullcontext())
    with mock.patch.multiple(
        runtime, index_of=lambda device: 1, stream=lambda index: 0x7F00_0000_0000 + index, guard=guard
    ):
        args = halves(1, 1, 1, 600, 128)
        masked_attention(*args)
        emulator.settings.current_device = 0
        evaluate(masked_attention, args, {})
    assert {role for _, role in emulator.kernels_run()} == {"decode", "merge", "query_grad", "key_grad"}
    assert {(launch.device, launch.stream) for launch in emulator.launches()} == {(1, 0x7F00_0000_0001)}
    assert {call.args for call in guard.call_args_list} == {(1,)}


def test_the_guard_switches_only_to_another_device():
    with mock.patch("torch.cuda.current_device", return_value=1):
        assert runtime.index_of(torch.device("cuda")) == 1
        assert runtime.index_of(torch.device("cuda:0")) == 0
        assert isinstance(runtime.guard(1), nullcontext)
        assert isinstance(runtime.guard(0), torch.cuda.device)
        assert runtime.guard(0).idx == 0


def test_a_failed_launch_raises(emulate):
    emulate(shared_limit=48 * 1024)
    with pytest.raises(RuntimeError, match=r"masked_attention: .* failed: more shared memory than the device has"):
        masked_attention(*halves(width=256))


def test_a_sequence_beyond_32_bit_positions_is_refused(emulate, emulator):
    emulate()
    key = torch.zeros(1, 1, 1, 8).expand(1, 1, 2**31, 8)
    with pytest.raises(ValueError, match=r"lengths up to 10\*\*9"):
        masked_attention(key[:, :, :1], key, key)
    assert not emulator.launches()
