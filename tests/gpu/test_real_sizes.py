"""Compares the kernels with float64 at sizes that reach every tiling, but are too slow to simulate on a CPU."""

import pytest
import torch

from fastmc import masked_attention, varlen_attn
from tests.ops import test_varlen_attn
from tests.ops.checking import agrees, holes
from tests.ops.examples import example
from tests.ops.test_masked_attention import operands

each_arithmetic = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
attention = pytest.mark.parametrize("op", ["masked_attention"])


@each_arithmetic
@pytest.mark.parametrize(
    ("op", "sizes", "options"),
    [
        ("trilinear_similarity", (60, 400, 30, 200), {}),
        *(("bi_attention", (16, 400, short, 200), {"mode": "max"}) for short in (30, 50, 150)),
        *(("bi_attention", (300, 200, short, 128), {"mode": "coattention"}) for short in (30, 50, 150)),
        *(("gated_gru", (40, 70, 0, size), {"return_states": True}) for size in (36, 80, 128, 200, 1024)),
        *(("episodic_memory", (batch, 70, 0, size), {}) for batch, size in ((128, 80), (9, 200))),
        *(("recurrent", (40, 70, 0, size), {}) for size in (36, 100, 128, 300)),
    ],
    ids=str,
)
def test_flow_ops(card, op, sizes, options, dtype):
    function, args, masks = example(op, *sizes)
    agrees(card, function, *args, **masks, **options, dtype=dtype)


@attention
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["float16", "bfloat16"])
@pytest.mark.parametrize("width", [64, 128])
def test_long_causal_attention_that_fills_the_card(card, op, width, dtype):
    args = *operands(8, 8, 640, 640, width), None, 0.1, True
    agrees(card, masked_attention, *args, key_mask=holes(8, 640), dtype=dtype)


@attention
@each_arithmetic
@pytest.mark.parametrize("width", [32, 64, 128, 256])
@pytest.mark.parametrize("rows", [2, 67], ids=["decoding", "training"])
def test_attention_at_each_head_size(card, op, rows, width, dtype):
    options = {"key_mask": holes(3, 530), "is_causal": True, "align": "bottom_right"}
    agrees(card, masked_attention, *operands(3, 2, rows, 530, width), **options, dtype=dtype)


@attention
@each_arithmetic
@pytest.mark.parametrize("window", [(30, 30), (600, 0)], ids=["narrow", "wide"])
def test_a_window_over_a_long_sequence(card, op, window, dtype):
    agrees(card, masked_attention, *operands(4, 8, 1100, 1100, 64), window_size=window, dtype=dtype)


@pytest.mark.parametrize("op", ["varlen_attn"])
@each_arithmetic
@pytest.mark.parametrize(
    ("queries", "keys"),
    [(range(200), range(200)), (range(500, 900, 50),) * 2, ((1,) * 8, range(0, 4000, 500))],
    ids=["many", "long", "decoding"],
)
def test_variable_lengths(card, op, queries, keys, dtype):
    args = test_varlen_attn.operands(queries, keys, heads=8, width=64)
    agrees(card, varlen_attn, *args, window_size=(-1, 0), enable_gqa=True, dropout_p=0.1, dtype=dtype)
