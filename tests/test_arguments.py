"""Bad input raises an error that names the argument, on every backend."""

import inspect

import pytest
import torch
from torch import zeros
from torch.nn.attention.bias import causal_lower_right

import fastmc
from tests.ops.examples import example

# Each case is an argument's name, a bad value, the error's type, and a pattern in its message.
# The examples have a batch of 3, lengths of 7 and 5, and a width of 12.
REFUSED = {
    "trilinear_similarity": [
        ("context", [[1.0]], TypeError, "list"),
        ("context", zeros(7, 12), ValueError, r"\(7, 12\)"),
        ("context", zeros(3, 7, 12).long(), TypeError, "int64"),
        ("query", zeros(3, 5, 11), ValueError, r"\(3, 5, 11\).*\(3, 5, 12\)"),
        ("query", zeros(3, 5, 12).half(), TypeError, "float16.*float32"),
        ("query", zeros(3, 5, 12, device="meta"), ValueError, "meta.*cpu"),
        ("query", zeros(3, 5, 12).to_sparse(), TypeError, "dense"),
        ("weight", None, TypeError, "NoneType"),
        ("weight", zeros(36).double(), TypeError, "float64"),
        ("bias", zeros(2), ValueError, r"\(2,\)"),
    ],
    "bi_attention": [
        ("weight", zeros(36, 1), ValueError, r"\(36,\)"),
        ("mode", "mean", ValueError, "'mean'.*'max'"),
        ("context_mask", zeros(3, 7), TypeError, "float32.*mask != 0"),
        ("context_mask", zeros(3, 5).bool(), ValueError, r"\(3, 7\)"),
        ("query_mask", zeros(3).bool(), ValueError, "integer lengths"),
        ("query_mask", torch.tensor([1, 6, 1]), ValueError, "length 6.*0 to 5"),
        ("score_context", zeros(3, 6, 12), ValueError, r"\(3, 7, 12\)"),
    ],
    "gated_gru": [
        ("gate", zeros(3, 8), ValueError, r"\(3, 8\).*\(3, 7\)"),
        ("weight_hh", zeros(24, 12), ValueError, r"\[3H,H\]"),
        ("weight_hh", zeros(36), ValueError, r"\(36,\)"),
        ("weight_ih", zeros(36, 12), ValueError, r"\(36, 15\)"),
        ("bias_hh", zeros(12), ValueError, r"\(36,\)"),
        ("h0", zeros(1, 3, 12), ValueError, r"\(3, 12\)"),
        ("mask", torch.tensor([-1, 1, 1]), ValueError, "length -1"),
        ("mask", [7, 7, 7], TypeError, "list"),
    ],
    "masked_attention": [
        ("query", zeros(12), ValueError, "length,width"),
        ("key", zeros(1, 4, 2, 5, 12), ValueError, r"must broadcast with \(3, 2\)"),
        ("key", zeros(3, 2, 5, 11), ValueError, "width"),
        ("key", zeros(2, 2, 5, 12), ValueError, "batch of 2"),
        ("key", zeros(3, 3, 5, 12), ValueError, "3 heads"),
        ("value", zeros(3, 2, 4, 12), ValueError, "5 rows"),
        ("attn_mask", zeros(3, 7, 5), ValueError, r"\(3, 2, 7, 5\)"),
        ("attn_mask", zeros(7, 5).long(), TypeError, "bool or floating"),
        ("attn_mask", causal_lower_right(7, 8), ValueError, "7 queries and 8 keys"),
        ("window_size", 3, TypeError, "pair"),
        ("query_mask", torch.tensor([8, 1, 1]), ValueError, "length 8"),
        ("dropout_p", float("nan"), ValueError, "0 to 1"),
        ("dropout_p", None, TypeError, "NoneType"),
        ("scale", torch.ones(2), TypeError, "number"),
        ("align", "right", ValueError, "bottom_right"),
    ],
}
CASES = [pytest.param(op, *case, id=f"{op}-{case[0]}") for op, cases in REFUSED.items() for case in cases]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(("op", "name", "value", "kind", "detail"), CASES)
def test_refused_by_name(backend, op, name, value, kind, detail):
    function, args, options = example(op)
    arguments = inspect.signature(function).bind(*args, **options).arguments
    with fastmc.use_backend(backend), pytest.raises(kind, match=f"^{op}: {name} .*{detail}"):
        function(**{**arguments, name: value})


@pytest.mark.parametrize("backend", ["cpu", "torch", "reference"])
@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        *(
            (
                {"cu_seq_k": torch.tensor(offsets)},
                ValueError,
                "cu_seq_k must start at 0, never decrease, and end at the 8",
            )
            for offsets in ([0, 9, 8], [0, 3, 9], [-1, 2, 8], [1, 4, 8], [0, 4, 7], [0, -(2**63), 8])
        ),
        ({"max_q": 4}, ValueError, "cu_seq_q has a sample of 5 rows, but max_q is 4"),
        ({"max_k": -1}, ValueError, "max_k is -1"),
        ({"max_k": 5.0}, TypeError, "max_k is a float"),
        ({"cu_seq_q": torch.tensor([0.0, 3, 8])}, TypeError, "cu_seq_q has dtype"),
        ({"cu_seq_q": [0, 3, 8]}, TypeError, "cu_seq_q is a list"),
        ({"cu_seq_k": torch.tensor([0, 8])}, ValueError, "cu_seq_k has 2 offsets"),
        ({"query": zeros(1, 8, 2, 4)}, ValueError, "query has shape"),
        ({"query": zeros(8, 4, 4)}, ValueError, "key has 2 heads, but must have 4 unless enable_gqa"),
        ({"value": zeros(7, 2, 4)}, ValueError, "value has shape"),
        ({"window_size": (-2, 0)}, ValueError, r"window_size\[0\] is -2"),
    ],
)
def test_varlen_attn_refuses_by_name(backend, changes, kind, message):
    x, offsets = zeros(8, 2, 4), torch.tensor([0, 3, 8])
    good = {"query": x, "key": x, "value": x, "cu_seq_q": offsets, "cu_seq_k": offsets, "max_q": 5, "max_k": 5}
    with fastmc.use_backend(backend), pytest.raises(kind, match=f"^varlen_attn: {message}"):
        fastmc.varlen_attn(**good | changes)


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ((zeros(2, 5, 7), zeros(2, 8)), "facts"),
        ((zeros(2, 5, 8), zeros(3, 8)), "question"),
        ((zeros(2, 5, 8), zeros(2, 8), torch.tensor([6, 1])), "mask"),
    ],
)
def test_episodic_memory_refuses_by_name(arguments, name):
    with pytest.raises(ValueError, match=f"^EpisodicMemory: {name} "):
        fastmc.nn.EpisodicMemory(8)(*arguments)
