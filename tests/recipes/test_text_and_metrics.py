import unicodedata

import pytest

from fastmc.recipes import metrics
from fastmc.recipes.readers.json_file import read_json
from fastmc.recipes.readers.squad import read_squad
from fastmc.recipes.text import detokenise, sentences, spaced_words, words


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Don\u2019t GO.", ["don", "'", "t", "go", "."]),
        ("NFL球队有308分", ["nfl", "球", "队", "有", "308", "分"]),
        ("Zoe\u0308 Zo\u00eb", ["zo\u00eb", "zo\u00eb"]),
        ("हिन्दी भाषा", ["हिन्दी", "भाषा"]),
        ("@entity12's <unk>", ["@entity12", "'", "s", "<", "unk", ">"]),
    ],
)
def test_words_in_any_script(text, expected):
    assert list(words(text)) == expected


def test_sentences_and_joining():
    assert sentences("It cost 1.5 pounds. Why?\n他走了。她来了。") == [
        "It cost 1.5 pounds.",
        "Why?",
        "他走了。",
        "她来了。",
    ]
    assert detokenise(words("I don't know, sorry.")) == "i don't know, sorry."


def test_answer_scores():
    assert metrics.answer_scores("The  Broncos!", ["Denver", "broncos"]) == (100, 100)
    assert metrics.answer_scores("red red car", ["a red bus"]) == (0, pytest.approx(40))
    assert metrics.answer_scores("花园。", ["大花园"], "小明去了大花园。") == (0, pytest.approx(80))


def test_the_scorer_reproduces_a_leaderboard_entry(data):
    predictions = read_json(data / "squad/predictions/bert_ensemble.json.gz").value
    questions = read_squad(data / "squad/dev-v1.1.json.gz")
    scores = [metrics.answer_scores(predictions[q.id], q.answers, q.passage) for q in questions]
    assert [round(sum(column) / len(scores), 3) for column in zip(*scores, strict=True)] == [86.206, 92.196]


def test_response_scores():
    responses = [["a", "b", "a", "b", "c"], ["a", "b"], []]
    assert metrics.distinct(responses, 1) == pytest.approx(300 / 7)
    assert metrics.distinct(responses, 2) == pytest.approx(60)
    assert metrics.bleu([[*"abcde"]], [[*"abcdx"]]) == pytest.approx(100 * (4 / 5 * 3 / 4 * 2 / 3 * 1 / 2) ** 0.25)


def test_ranking_scores():
    scores = metrics.at_k([0.1, 0.5, 0.0, 0.4], {1, 2}, 3)
    assert scores == pytest.approx({"precision_at_3": 100 / 3, "recall_at_3": 50, "f1_at_3": 40})


@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_korean_is_split_and_scored_by_syllable(form):
    passage = unicodedata.normalize(form, "아다는 런던에서 1815년")
    assert words(passage) == (*"아다는런던에서", "1815", "년")
    assert metrics.answer_scores("런던에서", ["런던"], passage) == (0, pytest.approx(200 / 3))
    assert words(passage, syllables=False) == ("아다는", "런던에서", "1815년")
    assert metrics.answer_scores("런던에서", ["런던"], passage, syllables=False) == (0, 0)


@pytest.mark.parametrize("syllables", [True, False])
def test_korean_is_written_back_with_its_spaces(syllables):
    text = "네, 저는 bbc에서 3년 동안 일했어요. ok?"
    assert detokenise(spaced_words(text, syllables), syllables) == text
