"""Small calls that between them reach every kind of kernel. `scripts/test-gpu` runs them under compute-sanitizer."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from fastmc import masked_attention, varlen_attn
from tests.ops.checking import evaluate, holes, on
from tests.ops.examples import OPS, example, memory_weights, remember
from tests.ops.test_masked_attention import operands

each_arithmetic = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])


def run(card, function, args, options, dtype):
    results = evaluate(function, *on(card, args, options, dtype=dtype))
    assert all(x.isfinite().all() for x in tree_leaves(results))


@each_arithmetic
@pytest.mark.parametrize("op", OPS)
def test_every_op(card, op, dtype):
    run(card, *example(op, 3, 37, 9, 36), dtype)


@pytest.mark.parametrize("op", ["bi_attention"])
@pytest.mark.parametrize("short", [9, 40, 70])
def test_coattention_in_each_bucket(card, op, short):
    function, args, masks = example(op, 3, 37, short, 36)
    run(card, function, args, {**masks, "mode": "coattention", "need_weights": True}, torch.bfloat16)


@pytest.mark.parametrize("op", ["gated_gru", "recurrent", "episodic_memory"])
def test_streamed_weights(card, op):
    run(card, *example(op, 3, 4, 0, 136), torch.bfloat16)


@pytest.mark.parametrize("op", ["episodic_memory"])
def test_dmn_plus(card, op):
    args = [torch.randn(3, 9, 36), torch.randn(3, 36), *memory_weights(36, "dmn+")]
    run(card, remember, args, {"mask": holes(3, 9)}, torch.bfloat16)


ATTENTION = {
    "attn_mask": lambda: ([*operands(2, 2, 70, 70, 64), torch.randn(70, 70), 0.1], {"key_mask": holes(2, 70)}),
    "bias for each key": lambda: ([*operands(2, 2, 70, 70, 64), torch.randn(2, 1, 1, 70)], {"is_causal": True}),
    "weights": lambda: (operands(2, 2, 70, 70, 40), {"need_weights": True, "key_mask": holes(2, 70)}),
    "decode": lambda: (operands(3, 2, 1, 600, 128), {"key_mask": torch.tensor([600, 0, 300])}),
    "window": lambda: (operands(2, 2, 150, 150, 64), {"window_size": (20, 5), "need_weights": True}),
    "tall tiles": lambda: (operands(8, 9, 520, 520, 64), {"is_causal": True, "key_mask": holes(8, 520)}),
}


@each_arithmetic
@pytest.mark.parametrize("op", ["masked_attention"])
@pytest.mark.parametrize("case", ATTENTION)
def test_attention(card, op, case, dtype):
    if (case, dtype) == ("tall tiles", torch.float32):
        pytest.skip("only tensor cores have tall tiles")
    run(card, masked_attention, *ATTENTION[case](), dtype)


@each_arithmetic
@pytest.mark.parametrize("op", ["varlen_attn"])
@pytest.mark.parametrize("max_q", [2, 70], ids=["decode", "tiled"])
def test_wrong_offsets(card, op, max_q, dtype):
    offsets = torch.tensor([5, 90, -1, 2**40, 100]), torch.tensor([-7, 400, 20, 590, 601], dtype=torch.int32)
    run(card, varlen_attn, [torch.randn(150, 2, 64), *torch.randn(2, 600, 2, 64), *offsets, max_q, 300], {}, dtype)
