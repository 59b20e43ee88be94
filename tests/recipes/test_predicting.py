"""`fastmc.load`, `fastmc predict --data`, and the memory that scoring and predicting take."""

import dataclasses
import json
import tracemalloc

import pytest
import torch

from fastmc import load
from fastmc.recipes import generated, predictor
from fastmc.recipes.catalog import RECIPES
from fastmc.recipes.readers.babi import Story
from fastmc.recipes.readers.dialogues import Exchange
from fastmc.recipes.readers.squad import Question
from fastmc.weights.frozen import FrozenWeight
from tests.recipes import samples
from tests.recipes.samples import MODELS

# These have several lengths, so that batching by length changes their order.
TEXTS = [(*story.facts, story.question) for story in generated.stories(9, seed=1)]


def assert_same(found, expected):
    """Assert that two lists of predictions are equal, except for rounding."""
    assert len(found) == len(expected)
    for one, other in zip(found, expected, strict=True):
        assert one.keys() == other.keys()
        for key in one:
            if key in ("score", "gates", "relevance"):
                torch.testing.assert_close(one[key], other[key], rtol=1e-4, atol=1e-6)
            else:
                assert one[key] == other[key]


def untrained(name, examples, **changes):
    kind = RECIPES[name]
    return kind.create(dataclasses.replace(kind.presets["small"], hidden_size=8, **changes), examples, None)


@pytest.mark.parametrize("name", MODELS)
def test_python_and_the_command_give_one_result_for_texts_and_files(fastmc, runs, write, tmp_path, monkeypatch, name):
    monkeypatch.setattr(predictor, "_CHUNK", 5)
    run = load(str(runs / name), device="cpu")
    assert not run.model.training
    expected = [run.predict(*texts) for texts in TEXTS]
    assert fastmc("predict", runs / name, "--json", *TEXTS[0]) == expected[0]
    assert_same(run.predict_many(iter(TEXTS)), expected)
    assert run.predict_many([]) == []
    if name == "bidaf":
        rows = [{"id": i, "context": " ".join(texts[:-1]), "question": texts[-1]} for i, texts in enumerate(TEXTS)]
        data, expected = samples.json_lines(rows), [{"id": i, **result} for i, result in enumerate(expected)]
        assert_same(run.predict_many(rows), expected)
    else:
        data = "".join(f"{number} {text}\n" for texts in TEXTS for number, text in enumerate(texts, 1))
    assert not fastmc("predict", runs / name, "--data", write(data), "--out", tmp_path / "out")
    written = (tmp_path / "out").read_text()
    assert_same([json.loads(line) for line in written.splitlines()], expected)
    assert fastmc("predict", runs / name, "--data", write(data)) == written


@pytest.mark.parametrize("supervised", [False, True])
def test_the_original_dmn_s_gates_do_not_depend_on_the_batch(supervised):
    stories = generated.stories(12)
    assert any(len(story.facts) == 1 for story in stories)  # whose facts are its words
    recipe = untrained("dmn", stories, variant="dmn", supervised=supervised)
    assert_same(recipe.predict(stories), [recipe.predict([story])[0] for story in stories])


def test_bidaf_s_offsets_count_in_the_passage_as_given_and_its_score_is_the_span_s_probability(runs):
    run, outputs = load(runs / "bidaf"), []
    run.model.register_forward_hook(lambda _, inputs, output: outputs.append(output))
    passage = "\n  \U0001f600 Zoe\u0308 went to the  garden. "
    result = run.predict(passage, "Who is in the garden?")
    assert passage[result["start"] : result["end"]] == result["answer"] == result["answer"].strip()
    ((start, end, _),) = outputs
    assert result["score"] == pytest.approx((start.T + end).exp().triu().max().item())


def test_a_cloze_score_is_the_candidate_s_share():
    recipe = untrained("bidaf", generated.questions(4, cloze=True), head="cloze")
    (result,) = recipe.predict([recipe.parse(["@entity1 met @entity1 .", "@placeholder met"])])
    assert (result["answer"], result["score"]) == ("@entity1", pytest.approx(1))


@pytest.mark.parametrize(
    "texts",
    [("Dr. Mary left. John came.", "Mary left. Where is John?"), ("Dr. Mary left. John came. Where is Dr. Mary?",)],
)
def test_a_question_is_never_split(runs, texts):
    assert load(runs / "dmn").predict(*texts)["facts"] == ["Dr. Mary left.", "John came."]


@pytest.mark.parametrize(
    ("examples", "error", "message"),
    [
        (["A passage."], TypeError, "example 0: the texts must be separate strings"),
        ([TEXTS[0], ("A passage.", None)], TypeError, "example 1: the texts must be separate strings"),
        ([{"context": "A passage."}], ValueError, 'example 0: the row has no "question"'),
        ([("A passage.", "More of it.", " ")], ValueError, "give a passage and then a question"),
        ([()], ValueError, "the text is empty"),
    ],
)
def test_a_bad_example_is_named(runs, examples, error, message):
    with pytest.raises(error, match=message):
        load(runs / "bidaf").predict_many(examples)


def test_a_failed_prediction_leaves_the_earlier_output(fastmc, files, runs, write, tmp_path, monkeypatch):
    monkeypatch.setattr(RECIPES["dmn"], "answer", lambda *_: torch.empty(2**59))
    out = write("earlier", "out")
    assert "out of memory" in fastmc("predict", runs / "dmn", "--data", files["dmn"], "--out", out, fails=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_output_goes_through_a_link(fastmc, runs, write, tmp_path):
    target = write("earlier")
    (tmp_path / "link").symlink_to(target)
    fastmc("predict", runs / "dmn", *TEXTS[0], "--out", tmp_path / "link")
    assert "answer" in json.loads(target.read_text())


@pytest.mark.parametrize(
    ("name", "short", "long"),
    [
        ("bidaf", Question("a b", "a"), Question("a " * 9000, "a")),
        ("dmn", Story(["a"] * 70, "a"), Story(["a " * 900], "a")),
        ("recosa", Exchange(["a"] * 50), Exchange(["a " * 900])),
    ],
)
def test_one_long_text_does_not_widen_a_whole_batch(name, short, long):
    kind = RECIPES[name]
    changes = {"max_turns": 50, "max_words": 900} if name == "recosa" else {}
    recipe = untrained(name, kind.generate(kind.presets["small"])[:1], **changes)
    encoded = [recipe.encode(example) for example in [*[short] * 20, long, *[short] * 20]]
    batches = list(recipe.batches(encoded, ""))
    assert sorted(index for indices, _ in batches for index in indices) == list(range(41))
    assert all(len(indices) == 1 or batch[0].numel() <= kind.batch_tokens for indices, batch in batches)
    assert len(batches) <= 3


@pytest.mark.parametrize("name", ["dmn", "recosa"])
def test_memory_grows_with_the_turns_and_not_with_their_square(write, name):
    def held(turns):
        lines = (f"{n + 1} " + ("Who?\ta\n" if n % 2 else f"{n} {'a ' * 40}.\n") for n in range(2 * turns))
        path, kind = write("".join(lines)), RECIPES[name]
        limit = {"max_facts" if name == "dmn" else "max_turns": 15}
        recipe = untrained(name, kind.read(path, kind.presets["small"]), **limit)
        tracemalloc.start()
        examples = kind.read(path, kind.presets["small"])
        encoded = recipe.for_training(examples)
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert encoded[-1].arrays[0][-3] is encoded[-2].arrays[0][-2]  # A text's ids are held once.
        return size

    assert held(1000) < 5 * held(250)


@pytest.mark.parametrize(("revision", "tokens"), [(1, ["런던에서"]), (2, [*"런던에서"])])
@pytest.mark.parametrize(
    ("name", "example"),
    [
        ("bidaf", Question("런던에서", "런던에서")),
        ("dmn", Story(["런던에서"], "런던에서", ("런던",))),
        ("recosa", Exchange(["런던에서"], "런던에서")),
    ],
)
def test_a_run_reads_korean_in_the_tokens_of_its_revision(name, example, revision, tokens):
    recipe = untrained(name, [example], revision=revision)
    ids = recipe.tokenise("런던에서")
    assert [recipe.words.tokens[index] for index in (ids[:, 2] if name == "bidaf" else ids)] == tokens
    assert not [*recipe.unread(example)]


@pytest.mark.parametrize("name", MODELS)
def test_a_run_is_served_with_frozen_weights(fastmc, files, runs, name):
    plain, frozen = (load(runs / name, device="cpu", weights=weights) for weights in (None, "float32"))
    assert any(isinstance(x, FrozenWeight) for x in frozen.model.parameters())
    assert_same(frozen.predict_many(TEXTS), plain.predict_many(TEXTS))
    rounded = load(runs / name, weights="int8").predict(*TEXTS[0])
    assert fastmc("predict", runs / name, "--json", "--weights", "int8", *TEXTS[0]) == rounded
    command = "evaluate", runs / name, "--json", "--data", files[name]
    assert fastmc(*command, "--weights", "float32") == pytest.approx(fastmc(*command), abs=2e-3)
    with pytest.raises(ValueError, match="int4"):
        load(runs / name, weights="int4")
