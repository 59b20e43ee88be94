"""Paths of the Triton launchers that the shared op tests do not reach. `test_interpreted.py` runs this file."""

from unittest import mock

import pytest
import torch

import fastmc
from fastmc.backends.triton import gate_scores, scoring
from tests.ops.checking import agrees, assert_same_bits, evaluate, holes, on
from tests.ops.examples import example, flow_operands


@pytest.mark.op("bi_attention")
@pytest.mark.parametrize("mode", ["max", "coattention"])
@pytest.mark.parametrize("short", [40, 70])
def test_long_queries_with_every_option_and_long_spans(target, mode, short):
    args = flow_operands(1, 140, short, 16)
    options = {"score_context": torch.randn_like(args[0]), "score_query": torch.randn_like(args[1])}
    options |= {"context_mask": holes(3, 140)[2:], "query_mask": holes(3, short)[2:], "zero_padding": True}
    with mock.patch.object(scoring, "_ENOUGH_PROGRAMS", 1):
        agrees(target, fastmc.bi_attention, *args, **options, mode=mode, need_weights=True, dtype=torch.float16)


@pytest.mark.op("bi_attention")
def test_more_partial_pools_than_one_tile_holds(target):
    agrees(target, fastmc.bi_attention, *flow_operands(1, 600, 2, 4))


@pytest.mark.op("bi_attention")
def test_half_precision_finds_the_best_score_that_float64_finds(target):
    # The two keys are 1 + 2**-10 and 1 + 2**-9, which bfloat16 cannot tell apart.
    context, query = torch.tensor([[[1.0], [2.0]]]), torch.tensor([[[2.0**-10], [2.0**-9]]])
    args = on(target, context, query, torch.tensor([1.0, 0.0, 1.0]), dtype=torch.bfloat16)
    _, (_, query_grad, _) = evaluate(lambda *args: fastmc.bi_attention(*args, concat=False)[1], args, {})
    assert (query_grad.flatten() != 0).tolist() == [False, True]


@pytest.mark.op("gated_gru")
@pytest.mark.parametrize("mode", ["dmn", "agru"])
def test_streamed_weights_with_every_option(target, mode):
    function, args, _ = example("gated_gru", 3, 4, 0, 130)
    mask = torch.tensor([[1, 0, 1, 0], [0, 0, 0, 0], [1, 1, 1, 0]]).bool()
    options = {"mask": mask, "h0": torch.randn(3, 130), "mode": mode, "return_states": True}
    agrees(target, function, *args, **options, dtype=torch.float16, wide=args[2:])


@pytest.mark.op("gated_gru")
def test_several_tiles_of_samples(target):
    function, args, _ = example("gated_gru", 19, 3, 0, 8)
    agrees(target, function, *args, mask=torch.arange(19) % 4, return_states=True, dtype=torch.bfloat16)


@pytest.mark.op("gate_scores")
def test_samples_grouped_for_the_weight_gradient(target):
    function, args, options = example("gate_scores", 5, 18, 0, 8)
    with mock.patch.object(gate_scores, "_WEIGHT_PROGRAMS", 2):
        agrees(target, function, *args, **options)


@pytest.mark.parametrize("op", ["bi_attention", "gated_gru", "gate_scores"])
def test_lengths_out_of_range_are_clamped(target, op):
    function, args, masks = on(target, *example(op, long=4, short=4))
    wild, tame = on(target, torch.tensor([2**40, -(2**40), 2]), torch.tensor([4, 0, 2]))
    assert_same_bits(*(evaluate(function, args, dict.fromkeys(masks, lengths)) for lengths in (wild, tame)))
