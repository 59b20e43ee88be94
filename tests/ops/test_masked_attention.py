import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils.checkpoint import checkpoint

from fastmc import masked_attention
from tests.ops.checking import agrees, assert_same_bits, each_dtype, evaluate, holes, lengths, on, on_hardware

pytestmark = pytest.mark.op("masked_attention")
each_alignment = pytest.mark.parametrize("align", ["top_left", "bottom_right"])


def operands(batch=3, heads=2, rows=9, columns=7, width=16, value_width=None, kv_heads=None):
    """Query, key and value [B,heads,L,d], laid out in memory as [B,L,heads,d], as a projection leaves them."""
    sizes = (
        (rows, heads, width),
        (columns, kv_heads or heads, width),
        (columns, kv_heads or heads, value_width or width),
    )
    return [randn(batch, *size).transpose(1, 2) for size in sizes]


SDPA_CALLS = {
    "plain": lambda: (operands(), {}),
    "causal": lambda: (operands(), {"is_causal": True, "scale": 0.4}),
    "bool mask": lambda: (operands(), {"attn_mask": torch.ones(9, 7).tril() > 0}),
    "float mask": lambda: (operands(), {"attn_mask": randn(3, 1, 1, 7)}),
    "one head": lambda: ([randn(3, 9, 8), randn(3, 7, 8), randn(3, 7, 5)], {"attn_mask": randn(3, 9, 7)}),
    "no batch": lambda: ([randn(9, 8), randn(7, 8), randn(7, 5)], {"attn_mask": randn(9, 7)}),
    "mixed ranks": lambda: ([randn(2, 9, 8), randn(3, 2, 7, 8), randn(7, 5)], {"attn_mask": randn(3, 1, 1, 7)}),
    "five dimensions": lambda: (
        [randn(2, 3, 2, 4, 8), randn(2, 1, 2, 5, 8), randn(3, 1, 5, 8)],
        {"attn_mask": randn(3, 1, 4, 5)},
    ),
    "grouped in three dimensions": lambda: ([randn(6, 9, 8), randn(3, 7, 8), randn(2, 7, 8)], {"enable_gqa": True}),
    "grouped in five dimensions": lambda: (
        [randn(2, 3, 4, 4, 8), randn(2, 1, 2, 5, 8), randn(2, 3, 2, 5, 8)],
        {"enable_gqa": True},
    ),
    "shared keys": lambda: ([randn(3, 2, 9, 8), randn(1, 1, 7, 8), randn(3, 1, 7, 8)], {}),
    "shared query": lambda: ([randn(1, 1, 9, 8), randn(3, 2, 7, 8), randn(3, 1, 7, 8)], {}),
    "grouped": lambda: ([randn(2, 6, 9, 8), randn(2, 3, 7, 8), randn(2, 2, 7, 8)], {"enable_gqa": True}),
}


@pytest.mark.parametrize("call", SDPA_CALLS)
def test_replaces_sdpa(target, call):
    args, options = on(target, *SDPA_CALLS[call]())
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = evaluate(F.scaled_dot_product_attention, args, options)
    torch.testing.assert_close(evaluate(masked_attention, args, options), expected)


@each_dtype
@each_alignment
@pytest.mark.parametrize("additive", [False, True])
def test_every_option_together(target, dtype, align, additive):
    mask = randn(1, 4, 9, 7).masked_fill(randn(9, 7) > 1, -torch.inf) if additive else torch.rand(3, 1, 9, 7) < 0.7
    options = {"key_mask": holes(3, 7), "query_mask": holes(3, 9).flip(0), "align": align, "need_weights": True}
    args = operands(heads=4, kv_heads=2, width=12, value_width=20)
    agrees(target, masked_attention, *args, mask, 0.25, True, scale=-0.3, enable_gqa=True, **options, dtype=dtype)


@each_dtype
@each_alignment
@pytest.mark.parametrize("shape", [(150, 150), (70, 200), (140, 67)], ids=str)
def test_causal_over_several_tiles(target, dtype, align, shape):
    rows, columns = shape
    masks = {"key_mask": torch.tensor([columns, columns - 66]), "query_mask": torch.tensor([rows - 3, rows])}
    agrees(target, masked_attention, *operands(2, 1, *shape, 32), is_causal=True, align=align, **masks, dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["float32", "float16"])
def test_masks_dropout_and_weights_over_several_tiles(target, dtype):
    masks = {"key_mask": holes(3, 140)[::2], "query_mask": holes(3, 80)[::2]}
    args = operands(2, 1, 80, 140)
    agrees(target, masked_attention, *args, randn(2, 1, 80, 140), 0.1, **masks, need_weights=True, dtype=dtype)


@each_dtype
@pytest.mark.parametrize("widths", [(1, 1), (25, 7), (64, 64), (80, 128), (128, 128), (256, 200)], ids=str)
def test_head_sizes(target, dtype, widths):
    agrees(target, masked_attention, *operands(1, 2, 18, 21, *widths), is_causal=True, dtype=dtype)


@each_dtype
@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("columns", [20, 600])
def test_decoding_over_a_ragged_cache(target, dtype, rows, columns):
    args = operands(3, 4, rows, columns, 40, kv_heads=2)
    options = {"key_mask": lengths(3, columns), "align": "bottom_right", "enable_gqa": True}
    agrees(target, masked_attention, *args, is_causal=True, **options, dtype=dtype)


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
def test_decoding_with_masks_dropout_and_weights(target, additive, dropout_p):
    mask = randn(3, 2, 1, 40) if additive else torch.rand(3, 1, 1, 40) < 0.5
    args = *operands(rows=1, columns=40), mask, dropout_p
    agrees(target, masked_attention, *args, key_mask=holes(3, 40), need_weights=True)


def test_float32_mask_beside_half_inputs(target):
    mask = randn(9, 7) + 1e5  # beyond float16
    query, key, value = on(target, *operands(), dtype=torch.float16)
    got = masked_attention(query, key, value, *on(target, mask))
    expected = masked_attention(query.float(), key.float(), value.float(), *on(target, mask - 1e5))
    torch.testing.assert_close(got.float(), expected, rtol=0, atol=0.02)
    mask = randn(9, 7)
    agrees(target, masked_attention, *operands(), mask, dtype=torch.float16, wide=[mask])


def test_row_masked_with_the_lowest_float_is_uniform(target):
    mask = torch.zeros(9, 7)
    mask[3], mask[:, 5] = (torch.finfo(torch.float32).min,) * 2
    args = on(target, *operands(), mask)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = evaluate(F.scaled_dot_product_attention, args, {})
    torch.testing.assert_close(evaluate(masked_attention, args, {}), expected)


def test_huge_scores(target):
    query, key, value = on(target, *operands(columns=80))
    (output, weights), grads = evaluate(masked_attention, [query, key, value], {"scale": 2e3, "need_weights": True})
    assert all(x.isfinite().all() for x in (output, *grads))
    torch.testing.assert_close(weights.sum(3), torch.ones_like(weights[..., 0]))
    torch.testing.assert_close(output, weights @ value)


@pytest.mark.parametrize("used", range(2))
def test_one_output_alone_has_a_gradient(target, used):
    agrees(target, lambda *args: masked_attention(*args, None, 0.2, need_weights=True)[used], *operands())


def test_one_tensor_as_query_key_and_value(target):
    agrees(target, lambda x: masked_attention(x, x, x, is_causal=True), randn(2, 2, 9, 8))


def test_dropout_rate_and_fresh_masks(target):
    args = on(target, *operands(2, 2, 60, 60, 8))
    first, second = (masked_attention(*args, dropout_p=0.25, need_weights=True)[1] == 0 for _ in range(2))
    assert float(first.float().mean()) == pytest.approx(0.25, abs=0.015)
    assert float((first & second).float().mean()) == pytest.approx(0.25**2, abs=0.01)
    assert not masked_attention(*args, dropout_p=1.0).any()


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_under_checkpointing(target, reentrant):
    def gradients(run):
        torch.manual_seed(3)
        args = [x.requires_grad_() for x in on(target, *operands())]
        run(masked_attention, *args, None, 0.4).sum().backward()
        return [x.grad for x in args]

    expected = gradients(lambda function, *args: function(*args))
    assert_same_bits(gradients(lambda *args: checkpoint(*args, use_reentrant=reentrant)), expected)


def test_output_keeps_the_heads_inside_the_length(target):
    assert masked_attention(*on(target, *operands())).transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("leading", [(), (3, 2, 2)], ids=str)
def test_a_padding_mask_belongs_to_the_first_leading_dimension(target, leading):
    keep = holes(3, 5) if leading else holes(3, 5)[2]
    query, key, keep = on(target, randn(*leading, 4, 8), randn(*leading, 5, 8), keep)
    as_attn_mask = keep.view(*leading[:1], *[1] * len(leading), 5)
    got = masked_attention(query, key, key, key_mask=keep, need_weights=True)
    torch.testing.assert_close(got, masked_attention(query, key, key, as_attn_mask, need_weights=True))
    assert got[1].shape == (*leading, 4, 5)


@pytest.mark.parametrize(
    ("bias", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 3)], ids=["upper", "lower"]
)
@pytest.mark.parametrize(
    "beside", [{}, {"key_mask": torch.tensor([7, 5, 2])}, {"window_size": (1, -1)}], ids=["alone", "padding", "window"]
)
def test_causal_bias_is_the_mask_that_it_stands_for(target, bias, diagonal, beside):
    args, beside, mask = on(target, operands(rows=4), beside, torch.ones(4, 7).tril(diagonal) > 0)
    torch.testing.assert_close(masked_attention(*args, bias(4, 7), **beside), masked_attention(*args, mask, **beside))


@each_alignment
@pytest.mark.parametrize("window", [(0, 0), (5, 2), (-1, 3), (70, -1), (2**70, 1)], ids=str)
def test_a_window_is_the_band_around_its_diagonal(target, align, window):
    args = on(target, *operands(1, 1, 70, 100, 8))
    ahead = torch.arange(100) - torch.arange(70)[:, None] - (30 if align == "bottom_right" else 0)
    left, right = (1000 if side < 0 else min(side, 1000) for side in window)
    expected = evaluate(masked_attention, args, {"attn_mask": on(target, (ahead >= -left) & (ahead <= right))[0]})
    torch.testing.assert_close(evaluate(masked_attention, args, {"window_size": window, "align": align}), expected)


@each_alignment
@pytest.mark.parametrize("rows", [1, 3, 80])
@pytest.mark.parametrize("need_weights", [False, True])
def test_a_window_combines_with_the_other_masks(target, align, rows, need_weights):
    masks = {"key_mask": holes(3, 100)[::2], "query_mask": holes(3, rows)[::2], "window_size": (9, 4), "align": align}
    args = *operands(2, 1, rows, 100, 8), randn(rows, 100)
    agrees(target, masked_attention, *args, **masks, need_weights=need_weights)


LONG_CALLS = {
    "plain": lambda: {},
    "causal": lambda: {"is_causal": True, "align": "bottom_right", "key_mask": torch.tensor([700, 513])},
    "window": lambda: {"window_size": (300, 40), "align": "bottom_right", "key_mask": holes(3, 700)[::2]},
    "dropout": lambda: {"dropout_p": 0.2, "query_mask": holes(3, 70)[::2], "need_weights": True},
    "hidden blocks": lambda: {"attn_mask": torch.arange(700) >= torch.arange(70)[:, None] * 11, "dropout_p": 0.2},
    "rising scores": lambda: {"attn_mask": torch.linspace(-300, 300, 700)},
}


@pytest.mark.parametrize("call", on_hardware(*LONG_CALLS))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def test_many_blocks_of_keys(target, call, dtype):
    agrees(target, masked_attention, *operands(2, 1, 70, 700, 12, 20), **LONG_CALLS[call](), dtype=dtype)


@pytest.mark.parametrize("columns", [1, 3])
@pytest.mark.parametrize("window", [(-1, -1), (0, 1)], ids=str)
def test_a_single_key(target, columns, window):
    only = torch.arange(columns) == torch.tensor([[0], [-1], [columns - 1]])
    options = {"key_mask": only, "query_mask": holes(3, 4).flip(0), "window_size": window, "enable_gqa": True}
    args = operands(3, 4, 4, columns, 5, 18, kv_heads=2)
    agrees(target, masked_attention, *args, need_weights=True, **options)
    args[0][2, 0, 0] = torch.nan
    assert masked_attention(*on(target, *args), enable_gqa=True)[2, 0, 0].isnan().all()
