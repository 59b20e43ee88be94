"""The plan cache: a repeated call skips its checks, and still gets the same results as a first call."""

import gc
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fastmc
from fastmc.backends.signature import CAPACITY, signature
from fastmc.ops.masked_attention import _OP as ATTENTION
from fastmc.runtime import choosing
from tests.ops.checking import assert_same_bits, evaluate, holes
from tests.ops.examples import OPS, cell_weights, example


@pytest.fixture(autouse=True)
def choices():
    """A spy on `choosing.choose`, which only the calls without a plan reach."""
    choosing.forget_choices()
    with mock.patch.object(choosing, "choose", side_effect=choosing.choose) as spy:
        yield spy


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("autocast", [False, True])
def test_a_repeated_call_is_not_planned_again(choices, op, autocast):
    with torch.autocast("cpu", enabled=autocast):
        for _ in range(4):
            evaluate(*example(op))
    assert choices.call_count == 2  # the first call is only noted, and the second makes the plan


def test_a_module_is_planned_as_one_call(choices):
    lstm = fastmc.nn.LSTM(3, 4, 3)
    for _ in range(4):
        lstm(torch.randn(5, 2, 3), mask=torch.tensor([5, 2]))
    assert choices.call_count == 2


# Calls whose builder casts, reshapes or creates a tensor, as a function, its arguments and its options.
CONVERTED = {
    "one head": lambda: (fastmc.masked_attention, [*torch.randn(3, 2, 5, 4), torch.randn(5, 5)], {}),
    "broadcast": lambda: (fastmc.masked_attention, [torch.randn(2, 4, 5, 4), *torch.randn(2, 1, 1, 5, 4)], {}),
    "uneven groups": lambda: (
        fastmc.masked_attention,
        [torch.randn(2, heads, 5, 4) for heads in (4, 2, 1)],
        {"enable_gqa": True},
    ),
    "dropout": lambda: (fastmc.masked_attention, [*torch.randn(3, 2, 2, 5, 4)], {"dropout_p": 0.5}),
    "integer flags": lambda: (fastmc.masked_attention, [*torch.randn(3, 3, 2, 5, 4)], {"key_mask": holes(3, 5).int()}),
    "agru": lambda: (fastmc.gated_gru, [torch.randn(2, 3, 4), torch.rand(2, 3), *cell_weights(4, 4)], {"mode": "agru"}),
    "0-d bias": lambda: (fastmc.trilinear_similarity, [*example("trilinear_similarity").args[:3], torch.randn(())], {}),
}


@pytest.mark.parametrize("case", CONVERTED)
def test_a_plan_repeats_its_conversions_on_the_new_tensors(choices, case):
    for _ in range(2):
        evaluate(*CONVERTED[case]())
    call = CONVERTED[case]()
    got = evaluate(*call)
    assert choices.call_count == 2
    choosing.forget_choices()
    assert_same_bits(got, evaluate(*call))


def test_each_call_draws_its_own_dropout_mask():
    x = torch.randn(2, 2, 16, 4)
    _, first, second, third = (fastmc.masked_attention(x, x, x, dropout_p=0.5) for _ in range(4))
    assert not first.equal(second)
    assert not second.equal(third)


def test_a_plan_made_for_one_tensor_in_three_places_serves_three_tensors():
    query, key, value = torch.randn(3, 2, 2, 5, 8)
    for _ in range(2):
        fastmc.masked_attention(query, query, query)
    assert_close(fastmc.masked_attention(query, key, value), F.scaled_dot_product_attention(query, key, value))


@pytest.mark.parametrize("kind", [float, np.float32, np.float64, torch.tensor, lambda x: torch.tensor(x).double()])
def test_scalars_are_whatever_torch_takes_and_are_read_on_each_call(kind):
    x = torch.randn(2, 2, 5, 8)
    for scale in (0.25, 0.25, 0.5):
        got = fastmc.masked_attention(x, x, x, None, kind(0.0), np.True_, scale=kind(scale))
        assert_close(got, F.scaled_dot_product_attention(x, x, x, is_causal=True, scale=scale))


def test_modules_accept_numpy_sizes_and_store_python_numbers():
    layer = fastmc.nn.BiAttention(np.int64(4), dropout=np.float32(0.5))
    assert (type(layer.width), type(layer.dropout)) == (int, float)
    assert fastmc.nn.KVCache(torch.tensor(3)).capacity == 3
    _, logits = fastmc.nn.EpisodicMemory(np.int32(4), np.int64(2))(torch.ones(1, 3, 4), torch.ones(1, 4))
    assert logits.shape == (1, 2, 3)


def test_a_scale_that_needs_a_gradient_is_refused():
    x = torch.randn(2, 5, 8)
    with pytest.raises(TypeError, match="scale is a tensor that requires a gradient"):
        fastmc.masked_attention(x, x, x, scale=torch.ones((), requires_grad=True))


def test_a_plan_is_not_reused_under_another_grad_mode_autocast_or_backend():
    x = torch.randn(2, 2, 5, 8, requires_grad=True)
    for _ in range(3):
        assert fastmc.masked_attention(x, x, x).requires_grad
        with torch.no_grad():
            assert not fastmc.masked_attention(x, x, x).requires_grad
        for dtype in (torch.bfloat16, torch.float16):
            with torch.autocast("cpu", dtype):
                assert fastmc.masked_attention(x, x, x).dtype == dtype
        assert fastmc.masked_attention(x, x, x).dtype == torch.float32
        with fastmc.use_backend("cuda"), pytest.raises(ValueError, match="was requested"):
            fastmc.masked_attention(x, x, x)


def test_lengths_are_checked_on_every_call():
    x = torch.randn(2, 2, 5, 8)
    for _ in range(2):
        fastmc.masked_attention(x, x, x, key_mask=torch.tensor([5, 1]))
    with pytest.raises(ValueError, match="length 6"):
        fastmc.masked_attention(x, x, x, key_mask=torch.tensor([6, 1]))


def test_new_lengths_do_not_grow_the_cache_without_limit():
    memory = torch.ones(1, 1, 2 * CAPACITY + 9, 1)
    for length in range(1, memory.shape[2]):
        fastmc.masked_attention(memory[:, :, :1], memory[:, :, :length], memory[:, :, :length])
        assert 0 < len(ATTENTION._plans) <= CAPACITY


@pytest.mark.parametrize("case", CONVERTED)
def test_a_plan_keeps_no_tensor_alive(choices, case):
    function, args, options = CONVERTED[case]()
    for _ in range(2):
        function(*[x.requires_grad_() for x in args], **options).sum().backward()
    watched = [weakref.ref(x.untyped_storage()) for x in args]
    del args, options
    choices.reset_mock()
    gc.collect()
    assert not any(reference() is not None for reference in watched)


def test_signature_tells_apart_whatever_a_plan_depends_on():
    x = torch.zeros(4, 4)
    values = [x, x.T, x[:2], x.flatten(), x.half(), x.bfloat16(), x.int(), x.clone().requires_grad_()]
    values += [torch.zeros(17)[1:].view(4, 4), None, True, 1, 1.0, "1", (1,), ((1,),), (1, 1), 0.0, False, 0, "", ()]
    keys = [signature(value) for value in values]
    assert None not in keys
    assert len(set(keys)) == len(keys)
    assert signature(torch.nn.Parameter(x + 1)) == signature(x.clone().requires_grad_())


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_there_is_no_signature_for_a_tensor_whose_memory_is_not_its_value():
    class Subclass(torch.Tensor):
        pass

    x = torch.ones(2, 2)
    others = x.to_sparse(), x.to("meta"), x.as_subclass(Subclass), torch.nested.nested_tensor([x, x[:1]])
    for value in (*others, torch.complex(x, x).conj().imag, [x], 2**70, np.float32(1)):
        assert signature(x, (value,)) is None
