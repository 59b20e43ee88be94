import numpy as np
import pytest
import torch
from torch import randn

import fastmc
from fastmc import masked_attention, varlen_attn
from tests.ops.checking import agrees, assert_same_bits, each_dtype, evaluate, on, upstream

pytestmark = pytest.mark.op("varlen_attn")


def operands(queries=(5, 0, 70, 9, 3), keys=(5, 4, 90, 2, 0), heads=2, kv_heads=2, width=12):
    tensors = [randn(sum(queries), heads, width), *randn(2, sum(keys), kv_heads, width)]
    offsets = [torch.tensor([0, *lengths]).cumsum(0).int() for lengths in (queries, keys)]
    return [*tensors, *offsets, max(queries), max(keys)]


def sample_by_sample(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, **options):
    queries, keys = cu_seq_q.diff().tolist(), cu_seq_k.diff().tolist()
    with fastmc.use_backend("reference"):
        outputs = [
            masked_attention(*(x.transpose(0, 1)[None] for x in sample), align="bottom_right", **options)
            for sample in zip(query.split(queries), key.split(keys), value.split(keys), strict=True)
        ]
    return torch.cat(outputs, 2)[0].transpose(0, 1)


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (3, 0), (2, 70)], ids=str)
def test_each_sample_attends_to_its_own_keys(target, window):
    args, options = on(target, *operands(kv_heads=1)), {"window_size": window, "enable_gqa": True}
    expected = evaluate(sample_by_sample, args, options)
    torch.testing.assert_close(evaluate(varlen_attn, args, options), expected)
    with fastmc.use_backend("torch"):
        torch.testing.assert_close(evaluate(varlen_attn, args, options), expected)


@each_dtype
def test_dropout_has_the_references_mask(target, dtype):
    agrees(target, varlen_attn, *operands(), dropout_p=0.3, window_size=(40, 0), scale=0.2, dtype=dtype)


@pytest.mark.parametrize("window", [(-1, 0), (30, 0)], ids=str)
def test_decoding_a_step_or_two_for_each_sample(target, window):
    args = operands((1, 2, 0, 1), (300, 17, 5, 0), heads=4)
    agrees(target, varlen_attn, *args, window_size=window, enable_gqa=True)


@pytest.mark.hardware
def test_one_long_sample_among_short_ones(target):
    lengths = (3, 1, 2, 300, 2, 4)
    agrees(target, varlen_attn, *operands(lengths, lengths, 1, 1, 32), window_size=(-1, 0), dropout_p=0.1)


def test_nan_stays_in_its_own_sample(target):
    args = on(target, *operands())
    clean = varlen_attn(*args)
    args[1][5:9] = args[2][5:9] = args[0][84:] = torch.nan  # keys that have no queries, and queries that have no keys
    assert_same_bits(varlen_attn(*args), clean)


def test_lengths_may_be_any_integers_that_are_large_enough(target):
    *args, max_q, max_k = on(target, *operands())
    expected = varlen_attn(*args, max_q, max_k, window_size=(3, 0))
    assert_same_bits(varlen_attn(*args, np.int64(max_q), torch.tensor(max_k), window_size=[3, np.int32(0)]), expected)
    torch.testing.assert_close(varlen_attn(*args, 2**70, 2**31, window_size=(3, 0)), expected)


def test_offsets_may_be_reused_before_backward(target):
    args = on(target, *operands((2, 3), (4, 1)))
    _, expected = evaluate(varlen_attn, args, {})
    output = varlen_attn(*[x.requires_grad_() for x in args[:3]], *args[3:])
    args[3].zero_(), args[4].zero_()
    assert_same_bits(list(torch.autograd.grad(output, args[:3], upstream(output))), expected)


def test_a_compiled_call_takes_other_lengths(target):
    torch.compiler.reset()
    compiled = torch.compile(varlen_attn, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, lengths in (("default", ((3, 5, 9), (4, 8, 7))), ("fail_on_recompile", ((6, 2), (3, 11)))):
        args = on(target, *operands(*lengths))
        with torch.compiler.set_stance(stance):
            assert_same_bits(evaluate(compiled, args, {}), evaluate(varlen_attn, args, {}))
