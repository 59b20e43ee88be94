import copy
import itertools
import pickle
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from bench.models import on_stock_layers
from fastmc.models import ReCoSa
from fastmc.nn import KVCache
from tests.adapters.unpadded import with_gradients
from tests.nn.comparing import assert_close

CONTEXT = torch.tensor([[[3, 4, 5], [6, 7, 0], [8, 0, 0]], [[4, 3, 0], [0, 0, 0], [0, 0, 0]]])
RESPONSE = torch.tensor([[5, 6, 7, 2], [3, 2, 0, 0]])
END = 2


def model(vocab_size=12, **options):
    return ReCoSa(vocab_size, **{"hidden_size": 16, "heads": 2, "blocks": 2, "feedforward_size": 24, **options}).eval()


def log_likelihood(network, context, response):
    return -F.cross_entropy(network(context, response).mT, response, ignore_index=0, reduction="none").sum(1)


def test_padding_and_other_samples_change_nothing():
    network = model()
    padded = network(F.pad(CONTEXT, (0, 2, 0, 3)), RESPONSE)
    torch.testing.assert_close(padded[1:, :2], network(CONTEXT[1:, :1, :2], RESPONSE[1:, :2]))


def test_a_token_sees_the_order_of_the_turns_but_not_itself_or_later_tokens():
    network, changed = model(), RESPONSE.clone()
    changed[:, 2:] = 9
    logits = network(CONTEXT, RESPONSE)
    torch.testing.assert_close(network(CONTEXT, changed)[:, :3], logits[:, :3])
    assert not torch.allclose(network(CONTEXT, changed)[:, 3], logits[:, 3])
    assert not torch.allclose(network(CONTEXT[:1].flip(1), RESPONSE[:1]), logits[:1], atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"beams": 3}, {"temperature": 1.0}], ids=str)
@pytest.mark.parametrize("heads", [2, 3])
def test_cached_and_uncached_generation_agree(options, heads):
    network, context, results = model(40, heads=heads), torch.randint(0, 40, (6, 4, 3)), []
    for cache in (True, False):
        generator = torch.Generator().manual_seed(1)
        with mock.patch.object(KVCache, "append", autospec=True, side_effect=KVCache.append) as append:
            results.append(network.generate(context, max_length=12, cache=cache, generator=generator, **options))
        assert append.called == cache
    assert results[0].shape[1] > 3
    assert torch.equal(*results)


def test_greedy_takes_the_best_allowed_token_and_pads_after_the_end():
    network, context = model(6), torch.randint(1, 6, (30, 2, 3))
    scores = network(context, torch.ones(30, 1, dtype=torch.int64))[:, 0].detach()
    network.output.bias.detach()[END] += (scores[:, 3:].amax(1) - scores[:, END]).median()  # half end at once
    response = network.generate(context, max_length=8, exclude=[1])
    ended = F.pad(response == END, (1, -1)).cumsum(1) > 0
    assert ended.any()
    assert torch.equal(response, (network(context, response)[:, :, 2:].argmax(2) + 2).masked_fill(ended, 0))


def test_a_wide_beam_finds_the_likeliest_response():
    network, context = model(5), torch.randint(1, 5, (4, 2, 3))
    network.output.bias.detach()[[0, END]] = torch.tensor([-1e4, -1.5])
    every = itertools.product(range(1, 5), repeat=3)
    options = torch.tensor([[0 if END in row[:i] else token for i, token in enumerate(row)] for row in every])
    best = torch.stack([log_likelihood(network, one.expand(64, -1, -1), options).max() for one in context])
    found = network.generate(context, max_length=3, beams=64)
    torch.testing.assert_close(log_likelihood(network, context, found), best)


def test_sampling_follows_the_distribution_at_its_temperature():
    network, context = model(6), CONTEXT[:1] % 6
    expected = (network(context, RESPONSE[:1, :1])[0, 0, 1:] / 0.5).softmax(0)
    drawn = network.generate(context.expand(4000, -1, -1), max_length=1, temperature=0.5)
    torch.testing.assert_close(drawn.flatten().bincount(minlength=6)[1:] / 4000, expected, atol=0.03, rtol=0)


def test_relevance_is_a_distribution_over_the_real_turns():
    relevance = model().relevance(CONTEXT, RESPONSE)
    torch.testing.assert_close(relevance.sum(1), torch.ones(2))
    assert torch.equal(relevance > 0, CONTEXT.any(2))


@pytest.mark.parametrize(("head_size", "expected"), [(None, 86), (64, 64)])
def test_six_heads_fit_a_width_of_512(head_size, expected):
    network = model(hidden_size=512, heads=6, head_size=head_size, blocks=1)
    assert network.response_blocks[0].context_attention.attention.head_dim == expected
    assert network(CONTEXT, RESPONSE).shape == (2, 4, 12)


def test_sampling_with_beams_is_refused():
    with pytest.raises(ValueError, match="must be 0 with beams"):
        model().generate(CONTEXT, beams=2, temperature=1.0)


def skipping_twin(network, **options):
    twin = model(skip_padding=True, **options)
    twin.load_state_dict(network.state_dict())
    return twin


# The first sample has padding between turns, inside a turn and inside its response. The second has no context, and
# the third has no response.
RAGGED = (
    torch.tensor([[[3, 0, 5], [0, 0, 0], [8, 0, 0]], [[0, 0, 0]] * 3, [[4, 3, 0]] * 3]),
    torch.tensor([[5, 0, 7, 2, 0], [3, 2, 0, 0, 0], [0, 0, 0, 0, 0]]),
)


@pytest.mark.parametrize("heads", [2, 3])
@pytest.mark.parametrize(("context", "response"), [(CONTEXT, RESPONSE), RAGGED, (0 * CONTEXT, 0 * RESPONSE)])
def test_skip_padding_keeps_the_logits_and_gradients_of_the_real_tokens(context, response, heads, launches):
    padded = model(heads=heads)
    skipping = skipping_twin(padded, heads=heads)
    kept = torch.tensor([[row[step:].any() for step in range(len(row))] for row in response])
    logits = skipping(context, response)
    assert not launches["masked_attention", "forward"]
    assert not logits[~kept].any()
    assert_close(with_gradients(logits[kept], skipping), with_gradients(padded(context, response)[kept], padded))
    assert launches["varlen_attn", "backward"] == 6 or not kept.any()


def test_only_skip_padding_changes_the_dropout_generator(launches):
    model().train()(CONTEXT, RESPONSE)
    assert not launches["dropout", "forward"]
    model(skip_padding=True).train()(CONTEXT, RESPONSE)
    assert launches["dropout", "forward"] == 2 * 2 + 2 * 3


def test_skip_padding_gives_the_same_when_it_has_to_run_padded():
    network, shapes = model(skip_padding=True, blocks=1), []
    expected = network(CONTEXT, RESPONSE)
    assert_close(torch.compile(network, fullgraph=True, backend="eager")(CONTEXT, RESPONSE), expected)
    network.response_blocks[0].register_forward_hook(lambda _, args, output: shapes.append(output[0].shape))
    assert_close(network(CONTEXT, RESPONSE), expected)
    assert shapes == [(2, 4, 16)]


def test_a_model_pickled_without_the_option_keeps_its_padded_logits():
    network = model()
    del network.skip_padding
    assert pickle.loads(pickle.dumps(network))(CONTEXT, RESPONSE).all()


def test_the_benchmark_s_stock_twin_gives_the_same_logits_without_our_kernels(launches):
    network = model(skip_padding=True)
    got = on_stock_layers(copy.deepcopy(network), packing=True).eval()(CONTEXT, RESPONSE)
    assert not launches
    assert_close(got[RESPONSE != 0], network(CONTEXT, RESPONSE)[RESPONSE != 0])
