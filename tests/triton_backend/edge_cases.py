"""Paths of the Triton launchers that the shared op tests do not reach. `test_interpreted.py` runs this file."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import fastmc
from fastmc.backends.triton import linear, scan_tiles, scoring
from tests.ops.checking import agrees, assert_same_bits, evaluate, holes, on
from tests.ops.examples import example, flow_operands, memory_weights, remember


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


@contextmanager
def large_batch_tiles():
    """Give a few sequences the tiles of a large batch."""
    with mock.patch.object(
        scan_tiles, "RESIDENT", [tiles._replace(tensor_cores_from=0) for tiles in scan_tiles.RESIDENT]
    ):
        assert scan_tiles.loop_tiles("lstm", 8, "half", 227 * 1024, sequences=1, backward=False).rows == 16
        yield


@pytest.mark.op("gated_gru")
def test_several_tiles_of_samples(target):
    function, args, _ = example("gated_gru", 19, 3, 0, 8)
    with large_batch_tiles():
        agrees(target, function, *args, mask=torch.arange(19) % 4, return_states=True, dtype=torch.bfloat16)


@pytest.mark.op("recurrent")
def test_several_tiles_of_samples_in_both_directions(target):
    function, args, options = example("recurrent", 19, 4, 0, 8)
    with large_batch_tiles():
        agrees(
            target, function, *args, **options, h0=torch.randn(2, 19, 8), c0=torch.randn(2, 19, 8), dtype=torch.float16
        )


@pytest.mark.op("recurrent")
def test_resets_in_tiles_of_samples(target):
    function, args, options = example("recurrent", 19, 5, 0, 8)
    with large_batch_tiles():
        agrees(
            target,
            function,
            *args,
            **options,
            reset=torch.rand(19, 5) < 0.4,
            h0=torch.randn(2, 19, 8),
            c0=torch.randn(2, 19, 8),
            dtype=torch.float16,
        )


@pytest.mark.op("recurrent")
def test_streamed_lstm_with_gaps_and_an_initial_state(target):
    function, args, options = example("recurrent", 3, 3, 0, 130)
    state = {"h0": torch.randn(2, 3, 130), "c0": torch.randn(2, 3, 130)}
    agrees(target, function, *args, **options, **state, dtype=torch.bfloat16, wide=args[1:])


@pytest.mark.op("recurrent")
def test_directions_that_differ_in_dtypes_with_and_without_biases(target):
    function, args, options = example("recurrent", 3, 3, 0, 8)
    agrees(target, function, *args, **options, dtype=torch.float16, wide=[args[1], args[6], args[7]])
    args[3] = args[4] = args[7] = args[8] = None
    agrees(target, function, *args, **options, dtype=torch.float16, wide=[args[1], args[6]])


@pytest.mark.op("episodic_memory")
def test_softmax_over_more_facts_than_one_tile_holds(target):
    args = torch.randn(1, 140, 4), torch.randn(1, 4), *memory_weights(4, "dmn+", 1)
    agrees(target, remember, *args, mask=holes(3, 140)[2:], passes=1)


@pytest.mark.op("episodic_memory")
def test_a_part_of_a_weight_gradient_takes_many_tiles(target):
    function, args, options = example("episodic_memory", 9, 18, 0, 4)
    with mock.patch.object(linear, "_WEIGHT_PROGRAMS", 1):
        agrees(target, function, *args, **options)


@pytest.mark.parametrize("op", ["bi_attention", "gated_gru", "recurrent", "episodic_memory"])
def test_lengths_out_of_range_are_clamped(target, op):
    function, args, masks = on(target, *example(op, long=4, short=4))
    out_of_range, clamped = on(target, torch.tensor([2**40, -(2**40), 2]), torch.tensor([4, 0, 2]))
    assert_same_bits(*(evaluate(function, args, dict.fromkeys(masks, lengths)) for lengths in (out_of_range, clamped)))
