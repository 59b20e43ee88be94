"""Sliding windows in each kernel, and the work that they avoid."""

import pytest
import torch
from torch import randn

from fastmc import masked_attention
from tests.cuda_backend.test_kernels import each_arithmetic, roles
from tests.cuda_backend.test_launches import halves, work
from tests.ops.checking import agrees, assert_same_bits, evaluate
from tests.ops.test_masked_attention import operands


@each_arithmetic
@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
@pytest.mark.parametrize("window", [(9, 5), (70, -1), (-1, 3)], ids=str)
def test_a_window_over_several_blocks_and_chunks(emulate, window, align, dtype):
    args = *operands(2, 1, 70, 150, 8), randn(70, 150), 0.1
    masks = {"key_mask": torch.arange(150) % torch.tensor([[151], [7]]) != 2, "query_mask": torch.tensor([70, 41])}
    agrees(emulate(), masked_attention, *args, **masks, align=align, window_size=window, need_weights=True, dtype=dtype)


def test_a_large_window_takes_tall_tiles(emulate, emulator):
    options = {"window_size": (200, 330), "query_mask": torch.tensor([300])}
    agrees(emulate(multiprocessors=1), masked_attention, *operands(1, 1, 515, 530, 64), **options, dtype=torch.float16)
    assert roles(emulator) == {"tall_forward", "tall_query_grad", "tall_key_grad"}


def test_chunks_outside_a_window_are_neither_loaded_nor_multiplied(emulate, emulator):
    emulate(multiprocessors=1)
    short, long, longer = (work(emulator, halves(1, 1, n, n), window_size=(32, 32)) for n in (192, 384, 576))
    assert [b - a for a, b in zip(short, long, strict=True)] == [b - a for a, b in zip(long, longer, strict=True)]
    # Each tile of 64 rows needs only two of the three chunks, and that holds for the first and last tiles too.
    assert short[0] <= work(emulator, halves(1, 1, 192, 192))[0] * 2 // 3


@pytest.mark.parametrize(("left", "splits"), [(99, 1), (599, 3)])
def test_decoding_reads_and_splits_the_window_alone(emulate, emulator, left, splits):
    target = emulate()
    args = halves(1, 4, 1, 2000, 64, kv_heads=1)
    options = {"key_mask": torch.tensor([1500]), "is_causal": True, "align": "bottom_right", "window_size": (left, -1)}
    masked_attention(*args, **options, enable_gqa=True)
    launch = emulator.launches()[0]
    assert (launch.blocks, launch.bytes_copied) == (splits, (splits * 4 + 2 * (left + 1)) * 64 * 2)
    agrees(target, masked_attention, *args, **options, enable_gqa=True, dtype=torch.float16)


@pytest.mark.parametrize("rows", [2, 9])
@pytest.mark.parametrize("side", [10**9, 2**31 - 1, 2**32, 2**62])
def test_a_side_beyond_32_bits_is_no_limit(emulate, side, rows):
    emulate()
    args, options = operands(rows=rows), {"align": "bottom_right", "key_mask": torch.tensor([7, 1, 0])}
    for window, meaning in [((side, side), (-1, -1)), ((side, 1), (-1, 1)), ((1, side), (1, -1))]:
        got, expected = (evaluate(masked_attention, args, {**options, "window_size": x}) for x in (window, meaning))
        assert_same_bits(got, expected)
