import itertools

import pytest
import torch
import torch.nn.functional as F

from fastmc.models import BiDAF

SWITCHES = [
    {},
    {"cell": "gru"},
    {"head": "cloze"},
    {"words": False},
    {"chars": False},
    {"c2q": False},
    {"q2c": False},
    {"c2q": False, "q2c": False},
]


def model(**options):
    return BiDAF(20, 12, hidden_size=6, word_size=5, char_filters=4, **options).eval()


def inputs():
    context, query = torch.randint(1, 20, (2, 7)), torch.randint(1, 20, (2, 4))
    context[1, 5:], query[1, 2:] = 0, 0
    spelling = torch.randint(1, 12, (20, 8)) * (torch.arange(8) < torch.arange(20)[:, None] % 9)
    return context, query, spelling[context], spelling[query]


@pytest.mark.parametrize("options", SWITCHES, ids=str)
def test_padding_changes_nothing_and_every_parameter_learns(options):
    network = model(**options)
    context, query, context_chars, query_chars = inputs()
    padded = network(context, query, F.pad(context_chars, (0, 3)), F.pad(query_chars, (0, 3)), need_weights=True)
    alone = network(context[1:, :5], query[1:, :2], context_chars[1:, :5], query_chars[1:, :2], need_weights=True)
    pointers = [(whole, part) for whole, part in zip(padded[:2], alone[:2], strict=True) if whole is not None]
    assert len(pointers) == (1 if options.get("head") == "cloze" else 2)
    for whole, part in pointers:
        torch.testing.assert_close(whole[1:, :5], part)
        torch.testing.assert_close(part.exp().sum(), torch.tensor(1.0))
    torch.testing.assert_close(padded.weights[1:, :5, :2], alone.weights)
    sum(whole[:, 0].sum() for whole, _ in pointers).backward()
    assert [name for name, parameter in network.named_parameters() if not parameter.grad.any()] == []


def test_the_defaults_have_the_published_size():
    network = BiDAF(2, 2)
    assert 2.3e6 < sum(parameter.numel() for parameter in network.parameters()) < 2.7e6


def test_the_end_layer_reads_the_start_weighted_summary():
    network, seen = model(), {}
    network.end_rnn.register_forward_pre_hook(lambda _, arguments: seen.update(features=arguments[0]))
    start = network(*inputs()).start
    flow, modelled, summary, product = seen["features"].split([48, 12, 12, 12], 2)
    torch.testing.assert_close(summary, (start.exp()[:, :, None] * modelled).sum(1, keepdim=True).expand(-1, 7, -1))
    torch.testing.assert_close(product, modelled * summary)
    torch.testing.assert_close(start[0], network.start(torch.cat([flow, modelled], 2))[0, :, 0].log_softmax(0))


@pytest.mark.parametrize("max_length", [1, 3, 50])
def test_best_span_equals_a_search_of_all_spans(max_length):
    start, end = torch.randn(2, 20, 9)
    spans = [(i, j) for i, j in itertools.combinations_with_replacement(range(9), 2) if j - i < max_length]
    expected = [max(spans, key=lambda span: s[span[0]] + e[span[1]]) for s, e in zip(start, end, strict=True)]
    first, last = BiDAF.best_span(start, end, max_length=max_length)
    assert list(zip(first.tolist(), last.tolist(), strict=True)) == expected


def test_candidates_sum_over_their_mentions():
    start = torch.tensor([[0.2, 0.3, 0.2, 0.3]]).log()
    scores = BiDAF.candidate_scores(start, torch.tensor([[1, 2, 1, 0]]), 3)
    torch.testing.assert_close(scores.exp(), torch.tensor([[4 / 7, 3 / 7, 0]]))


def test_missing_inputs_are_named():
    with pytest.raises(ValueError, match="words and chars are both off"):
        model(words=False, chars=False)
    with pytest.raises(TypeError, match="context_chars is a NoneType"):
        model()(*inputs()[:2])


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_the_matching_start_attends_to_the_same_word(cell):
    torch.manual_seed(0)
    query = torch.arange(1, 11)[None]
    places = torch.randperm(10)
    shares = {}
    for init in ("torch", "matching"):
        network = BiDAF(11, 2, hidden_size=32, word_size=32, chars=False, cell=cell, init=init).eval()
        shares[init] = network(query[:, places], query, need_weights=True).weights[0, range(10), places].mean()
    assert shares["torch"] < 0.2
    assert shares["matching"] > 0.8
