import pytest
import torch

from fastmc import bi_attention
from tests.ops.checking import agrees, each_dtype, evaluate, holes, on
from tests.ops.examples import example, flow_operands

pytestmark = [pytest.mark.op("bi_attention"), pytest.mark.parametrize("mode", ["max", "coattention"])]


@pytest.mark.parametrize("zero_padding", [False, True])
@pytest.mark.parametrize("concat", [True, False])
@pytest.mark.parametrize("need_weights", [False, True])
def test_output_options(target, mode, zero_padding, concat, need_weights):
    _, args, masks = example("bi_attention", batch=4)
    options = {"zero_padding": zero_padding, "concat": concat, "need_weights": need_weights}
    agrees(target, bi_attention, *args, **masks, mode=mode, **options)


@pytest.mark.parametrize(
    "which", [("score_context",), ("score_query",), ("score_context", "score_query")], ids="+".join
)
@pytest.mark.parametrize("zero_padding", [False, True])
def test_separate_score_inputs(target, mode, which, zero_padding):
    _, args, masks = example("bi_attention", batch=4)
    score_inputs = {name: torch.randn_like(args[name == "score_query"]) for name in which}
    agrees(target, bi_attention, *args, **masks, **score_inputs, mode=mode, zero_padding=zero_padding)


@each_dtype
@pytest.mark.parametrize("sizes", [(3, 150, 30, 200), (1, 70, 140, 40), (1, 20, 9, 1024)], ids=str)
def test_several_tiles(target, mode, dtype, sizes):
    batch, long, short, _ = sizes
    masks = holes(batch, long), torch.tensor([short, short // 2, 7][:batch])
    agrees(target, bi_attention, *flow_operands(*sizes), *masks, mode=mode, need_weights=True, dtype=dtype)


def test_float32_weight_beside_half_inputs(target, mode):
    args = flow_operands(2, 9, 5, 24)
    agrees(target, bi_attention, *args, mode=mode, dtype=torch.float16, wide=args[2:])


@pytest.mark.parametrize("used", range(3))
def test_one_output_alone_has_a_gradient(target, mode, used):
    def one(*args):
        (c2q, q2c), weights = bi_attention(*args, mode=mode, concat=False, need_weights=True)
        return (c2q, q2c, weights)[used]

    agrees(target, one, *flow_operands(2, 9, 5, 12))


def test_tied_scores_send_the_gradient_to_the_first(target, mode):
    context, query, weight = flow_operands(1, 6, 1, 8)
    agrees(target, bi_attention, context, query.repeat(1, 70, 1), weight, mode=mode)


def test_huge_scores(target, mode):
    context, query, weight = on(target, *flow_operands(2, 9, 5, 16))
    outputs, grads = evaluate(bi_attention, [context, query, weight * 5e3], {"mode": mode, "need_weights": True})
    assert all(x.isfinite().all() for x in (*outputs, *grads))
    torch.testing.assert_close(outputs[1].amax(2), torch.ones_like(outputs[1][..., 0]))


def test_nan_in_padded_context_rows_stays_there(target, mode):
    context, query, weight, mask = on(target, *flow_operands(3, 9, 5, 12), holes(3, 9))
    expected = bi_attention(context, query, weight, mask, mode=mode)
    got = bi_attention(context.masked_fill(~mask[..., None], torch.nan), query, weight, mask, mode=mode)
    torch.testing.assert_close(got[mask], expected[mask])


def test_nan_in_one_row_reaches_the_whole_q2c(target, mode):
    context, query, weight = on(target, *flow_operands(1, 9, 5, 12))
    scored = context.clone()
    scored[0, 4, 0] = torch.nan
    c2q, q2c = bi_attention(context, query, weight, mode=mode, score_context=scored, concat=False)
    assert q2c.isnan().all()
    assert c2q.isnan().any(2).tolist() == [[row == 4 for row in range(9)]]


def test_more_padding_changes_nothing(target, mode):
    context, query, weight, *kept = on(target, *flow_operands(1, 80, 40, 12), torch.tensor([9]), torch.tensor([5]))
    expected = bi_attention(context[:, :9], query[:, :5], weight, mode=mode)
    torch.testing.assert_close(bi_attention(context, query, weight, *kept, mode=mode)[:, :9], expected)


@pytest.mark.only("cpu")
@pytest.mark.parametrize("offsets", [(100, 100), (-100, 0), (0, 1000)], ids=str)
def test_the_bound_holds_far_from_zero(target, mode, offsets):
    for _ in range(8):
        _, (context, query, weight), masks = example("bi_attention", 4, 60, 12, 64)
        agrees(target, bi_attention, context + offsets[0], query + offsets[1], weight, **masks, mode=mode)


@pytest.mark.parametrize(
    ("offset", "query_len", "tied"), [(-5, 4, True), (-5, 40, True), (100, 4, True), (100, 4, False)], ids=str
)
def test_softmax_gradients_cancel_far_from_zero(target, mode, offset, query_len, tied):
    # Equal weights make the scores large. With identical queries, the c2q weights' gradient is all in its mean.
    context, query, _ = flow_operands(1, 12, query_len, 33)
    query = (query[:, :1] + offset).expand_as(query) if tied else query + offset
    agrees(target, bi_attention, context + offset, query, torch.full((99,), -0.1543), mode=mode, neighbours=8)


@pytest.mark.parametrize(("seed", "weight_count"), [(12, 1), (15, 99)])
def test_the_rounding_of_the_pools_does_not_reach_the_gradients(target, mode, seed, weight_count):
    # With these seeds, a few context rows share nearly all the weight of a pool.
    torch.manual_seed(seed)
    context, query, weight = flow_operands(1, 12, 40, 33)
    args = context + 100, query + 100, weight[:weight_count].expand(99)
    agrees(target, bi_attention, *args, mode=mode, need_weights=True, neighbours=8)


@pytest.mark.only("cpu")
@pytest.mark.parametrize("variant", ["plain", "split", "offset"])
def test_a_sample_too_large_for_the_cache(target, mode, variant):
    context, query, weight = flow_operands(2, 1000, 650, 5)
    options = {"context_mask": holes(3, 1000)[::2], "query_mask": torch.tensor([650, 600]), "mode": mode}
    if variant == "split":
        options |= {"concat": False, "zero_padding": True, "need_weights": True, "score_context": context.flip(1)}
    offset = 100 if variant == "offset" else 0
    agrees(target, bi_attention, context + offset, query + offset, weight, **options)
