from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from fastmc import backends
from fastmc.models import DMN

VARIANTS = pytest.mark.parametrize("variant", ["dmn", "dmn+"])
STORY = torch.tensor([[[3, 4, 5], [6, 7, 0], [8, 0, 0]], [[4, 3, 9], [0, 0, 0], [0, 0, 0]]])
QUESTION = torch.tensor([[2, 3], [5, 0]])


def model(**options):
    return DMN(10, 6, hidden_size=8, **options).eval()


def facts_of(network):
    seen = []
    network.memory.register_forward_pre_hook(lambda _, arguments: seen.append(arguments))
    network(STORY, QUESTION)
    return seen[0][0], seen[0][2]


def torch_gru(layer):
    stock = torch.nn.GRU(8, 8, batch_first=True, bidirectional=layer.bidirectional)
    stock.load_state_dict(layer.state_dict())
    return stock


@VARIANTS
@pytest.mark.parametrize("end_of_passes", [False, True])
def test_padding_and_other_samples_change_nothing(variant, end_of_passes):
    network = model(variant=variant, end_of_passes=end_of_passes, answer_length=2)
    together = network(F.pad(STORY, (0, 2, 0, 4)), F.pad(QUESTION, (0, 3))).answer_logits
    assert together.shape == (2, 2, 6)
    torch.testing.assert_close(together[:1], network(STORY[:1], QUESTION[:1]).answer_logits)
    torch.testing.assert_close(together[1:], network(STORY[1:, :1], QUESTION[1:, :1]).answer_logits)


def test_original_facts_are_sentence_ends_or_the_words_of_a_lone_sentence():
    network = model(variant="dmn")
    facts, mask = facts_of(network)
    gru = torch_gru(network.story_rnn)
    assert mask.all()
    torch.testing.assert_close(facts[0], gru(network.embedding(torch.arange(3, 9)))[0][[2, 4, 5]])
    torch.testing.assert_close(facts[1], gru(network.embedding(STORY[1, 0]))[0])


def test_plus_facts_are_position_encoded_and_fused_in_both_directions():
    network = model()
    sentences = torch.zeros(3, 8)
    for index, words in enumerate([[3, 4, 5], [6, 7], [8]]):
        for j, word in enumerate(words, 1):
            weights = (1 - j / len(words)) - torch.arange(1, 9) / 8 * (1 - 2 * j / len(words))
            sentences[index] += weights * network.embedding.weight[word]
    states = torch_gru(network.story_rnn)(sentences)[0]
    torch.testing.assert_close(facts_of(network)[0][0], states[:, :8] + states[:, 8:])


def test_the_end_of_passes_fact_stops_the_passes():
    network = model(variant="dmn", passes=4, end_of_passes=True)
    choices = torch.tensor([[0, 1, 3, 2], [3, 0, 1, 2]])  # Fact 3 ends the passes, except in the first pass.
    network.memory.register_forward_hook(lambda _, __, output: (output[0], F.one_hot(choices, 4).float()))
    output = network(STORY, QUESTION)
    assert output.passes.tolist() == [2, 4]
    torch.testing.assert_close(output.answer_logits, network(STORY, QUESTION, passes=output.passes).answer_logits)
    longer = network(STORY, QUESTION, passes=torch.tensor([3, 4])).answer_logits
    assert not torch.allclose(output.answer_logits[0], longer[0])


def test_gate_loss_follows_the_supports_and_then_the_end():
    network = model(variant="dmn", passes=4, end_of_passes=True)
    logits = network(STORY, QUESTION).gate_logits
    cost = -logits.log_softmax(2) + 0.1 * (logits.logsumexp(2, keepdim=True) - 2).square()
    expected = [cost[0, 0, 1] + cost[0, 1, 0] + cost[0, 2, 3], cost[1, 0, 2] + cost[1, 1, 3]]
    torch.testing.assert_close(network.gate_loss(logits, STORY, torch.tensor([[2, 1], [1, 0]])), torch.stack(expected))
    assert not network.gate_loss(logits, STORY, torch.zeros(2, 1, dtype=torch.int64)).any()


def test_the_answer_cell_reads_its_previous_answer_and_the_question():
    network, calls = model(variant="dmn", answer_length=2), []
    network.answer_cell.register_forward_pre_hook(lambda _, arguments: calls.append(arguments[0]))
    logits = network(STORY, QUESTION).answer_logits
    question = torch_gru(network.question_rnn)(network.embedding(QUESTION[0]))[1][0]
    torch.testing.assert_close(calls[1][0], torch.cat([logits[0, 0].softmax(0), question]))


@pytest.mark.parametrize(
    ("story", "error", "message"),
    [
        (STORY.float(), TypeError, "story has dtype torch.float32"),
        (STORY[0], ValueError, r"story has shape \(3, 3\), but must be \[B,sentences,words\]"),
        (STORY[:1], ValueError, "question has a batch of 2, but story has 1"),
    ],
)
def test_bad_ids_are_named(story, error, message):
    with pytest.raises(error, match=message):
        model()(story, QUESTION)


def test_glorot_start_scales_each_gate_by_its_own_fan():
    model = DMN(20, 5, hidden_size=64, init="glorot")
    spreads = [float(block.std()) for block in model.story_rnn.weight_hh_l0.detach().chunk(3)]
    assert spreads == pytest.approx([64**-0.5] * 3, rel=0.05)
    assert not model.embedding.weight[0].any()
    with pytest.raises(ValueError, match="init is 'zeros'"):
        DMN(20, 5, init="zeros")


def test_a_long_answer_runs_on_scan_with_the_loops_numbers(monkeypatch):
    network, launcher = (
        DMN(20, 5, hidden_size=8, variant="dmn", answer_length=6).eval(),
        backends.launcher("cpu", "scan"),
    )

    def run():
        logits = network(STORY, QUESTION).answer_logits
        return logits, torch.autograd.grad(logits.sin().sum(), list(network.parameters()), materialize_grads=True)

    with mock.patch.object(launcher, "backward", wraps=launcher.backward) as backward:
        fused = run()
        monkeypatch.setattr("fastmc.models.dmn._LONG_ANSWER", 7)
        torch.testing.assert_close(fused, run())
    assert backward.call_count == 1
