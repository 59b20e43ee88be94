import dataclasses
import io
import subprocess
import sys
from xml.etree import ElementTree

import matplotlib
import pytest
import torch

from fastmc.cli import main
from fastmc.recipes import generated
from fastmc.recipes.catalog import RECIPES
from fastmc.recipes.checkpoint import Checkpoint
from fastmc.recipes.readers.babi import Story
from fastmc.recipes.readers.squad import Question
from tests.recipes import samples
from tests.recipes.samples import MODELS, TINY

STORY = "Mary went to the garden.", "John ran to the office.", "Mary moved to the cellar."


def test_with_no_data_the_dmn_learns_generated_stories_and_says_so(fastmc, write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    fastmc("train", "dmn")
    assert "generated" in fastmc.stderr
    assert "57/57" in fastmc.stderr  # the progress bar
    unseen = write(samples.babi(generated.stories(200, seed=1)))
    assert fastmc("evaluate", "runs/dmn", "--data", unseen, "--json")["accuracy"] >= 95
    assert fastmc("predict", "runs/dmn", " ".join(STORY), "Where is Mary?") == "cellar\n"


def test_the_supervised_dmn_learns_answers_of_several_words_and_when_to_stop(fastmc, write, tmp_path):
    stories = [
        story._replace(answer=story.answer * (1 + ("John" in story.question))) for story in generated.stories(1500)
    ]
    options = "--preset", "small", "--variant", "dmn", "--supervised", "--batch-size", 32
    fastmc("train", "dmn", "--data", write(samples.babi(stories)), "--out", tmp_path / "run", *options)
    assert fastmc("predict", tmp_path / "run", *STORY, "Where is Mary?") == "cellar\n"
    result = fastmc("predict", tmp_path / "run", *STORY, "Where is John?", "--json")
    assert result["answer"] == "office,office"
    assert [result["facts"][gates.index(max(gates))] for gates in result["gates"]] == [STORY[1], "(end of passes)"]


def test_bidaf_learns_spans_and_cuts_them_from_the_text(fastmc, tmp_path):
    fastmc("train", "bidaf", "--out", tmp_path, "--epochs", 3, "--unknown-vectors", 1, "--no-chars")
    passage = "John ran to the office. Daniel moved to the garden. Sandra went to the cellar. Mary was tired."
    assert fastmc("predict", tmp_path, passage, "Who is in the garden?") == "Daniel\n"


def test_the_cloze_head_learns_generated_question_files(fastmc, write, tmp_path):
    fastmc("train", "bidaf", "--head", "cloze", "--out", tmp_path / "run")
    for question in generated.questions(100, seed=1, cloze=True):
        write(samples.cloze(question), f"{question.id}.question")
    assert fastmc("evaluate", tmp_path / "run", "--data", tmp_path, "--json")["accuracy"] >= 90


def test_recosa_learns_to_respond_and_scores_relevance(fastmc, write, tmp_path):
    fastmc("train", "recosa", "--out", tmp_path / "run")
    assert fastmc("predict", tmp_path / "run", STORY[1], "Hello.", "Where is John?", "--beams", 2) == "in the office.\n"
    stories = [Story(STORY, "Where is John?", ("office",), (1,)), Story(STORY, "Where is Mary?", ("cellar",), (2,))]
    scores = fastmc("evaluate", tmp_path / "run", "--data", write(samples.babi(stories)), "--json")
    assert (scores["recent_precision_at_1"], scores["recall_at_3"], scores["f1_at_3"]) == (50, 100, 50)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("bidaf", {"exact_match", "f1"}),
        ("dmn", {"accuracy", "loss"}),
        ("recosa", {"perplexity", "bleu", "distinct_1", "distinct_2"}),
    ],
)
def test_evaluate_gives_the_documented_keys(fastmc, files, runs, name, keys):
    assert set(fastmc("evaluate", runs / name, "--data", files[name], "--json")) == {*keys, "examples"}
    assert set(fastmc("evaluate", runs / name, "--data", files[name]).split()[::2]) == {*keys, "examples"}


def test_an_answer_that_training_never_saw_is_wrong(fastmc, runs, write):
    data = write(samples.babi([Story(STORY, "Where is Mary?", ("on", "the", "moon"))]))
    assert fastmc("evaluate", runs / "dmn", "--data", data, "--json")["accuracy"] == 0


def test_glove_vectors_are_loaded_and_stay_frozen(fastmc, files, write, tmp_path):
    glove = write("garden 1 2 3\nMary 4 5 6\n")
    fastmc(
        "train", "bidaf", "--data", files["bidaf"], "--glove", glove, "--out", tmp_path / "run", *TINY, "--epochs", 1
    )
    fastmc("train", "bidaf", "--data", files["bidaf"], "--out", tmp_path / "run", "--epochs", 2, "--resume")
    resume = "train", "bidaf", "--data", files["bidaf"], "--out", tmp_path / "run", "--resume", "--glove"
    fastmc(*resume, write("mary 4.0 5.0 6.0\ngarden 1 2 3\n"))
    for other in ("garden 1 2 3\nMary 4 5 7\n", "garden 1 2 3\nJohn 4 5 6\n", "garden 1 2\nMary 4 5\n"):
        assert "was not started with the vectors in" in fastmc(*resume, write(other), fails=True)
    recipe = Checkpoint(tmp_path / "run").recipe(torch.device("cpu"))
    assert recipe.model.word_embedding.weight[recipe.words.ids(["mary", "garden"])].tolist() == [[4, 5, 6], [1, 2, 3]]


def test_answers_map_to_the_tokens_that_cover_them(runs):
    recipe = Checkpoint(runs / "bidaf").recipe(torch.device("cpu"))
    for passage, answer, expected in [
        ("小明 去了花园。", "花园", [4, 5]),
        ("It's in  the 1990s, ok", " the 1990", [4, 5]),
    ]:
        assert recipe.encode(Question(passage, "?", (answer,), passage.index(answer))).arrays[4].tolist() == expected


@pytest.mark.parametrize("name", MODELS)
def test_plots_keep_text_as_text(fastmc, runs, tmp_path, name):
    odd = r"Is [bold]$\x$ <b> 花?"
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        fastmc("predict", runs / name, *STORY, odd, "--plot", tmp_path / "plot.svg")
    assert odd in "".join(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())


def test_texts_can_come_from_standard_input(fastmc, runs, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("\ufeffHowdy\r\n\r\nWhere is Mary?\r\n"))
    assert fastmc("predict", runs / "recosa", "-", "--json")["turns"] == ["Howdy", "Where is Mary?"]
    assert "does not know: howdy" in fastmc.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("predict dmn Where?", "give a story and then a question"),
        ("predict bidaf Where?", "give a passage and then a question"),
        ("predict dmn A. Who? --beams 2", "--beams is for recosa"),
        ("predict recosa Hi --beams 0", "--beams is 0"),
        ("predict recosa Hi --plot plot.txt", "must end in one of .png"),
        ("predict recosa", "give either texts or --data"),
        ("predict recosa Hi --data data", "give either texts or --data"),
        ("predict recosa --data data --plot plot.png", "--plot draws one example"),
        ("predict recosa --data dmn/losses.csv --out dmn/losses.csv", "--out would replace --data"),
        ("predict recosa Hello --out nowhere/out", "nowhere/out'"),
        ("predict nothing Hi", "has no checkpoint.json"),
        ("predict recosa Hi --device abacus", "--device abacus cannot be used"),
        ("evaluate dmn --data missing.txt", "missing.txt"),
        ("train dmn --out new --epochs 0", "--epochs is 0, but must be at least 1"),
        ("train dmn --out new --learning-rate nan", "--learning-rate is nan"),
        ("train dmn --out dmn/checkpoint.json", "--out needs a folder"),
    ],
)
def test_bad_arguments_get_one_line(fastmc, runs, monkeypatch, arguments, message):
    monkeypatch.chdir(runs)
    (line,) = fastmc(*arguments.split(), fails=True).splitlines()
    assert message in line


def test_a_preset_belongs_to_one_model(fastmc, files, tmp_path, monkeypatch, capsys):
    presets = RECIPES["dmn"].presets
    extra = dataclasses.replace(presets["small"], hidden_size=7, epochs=1)
    monkeypatch.setattr(RECIPES["dmn"], "presets", {**presets, "extra": extra})

    def printed(*arguments):
        with pytest.raises(SystemExit):
            main(["train", *arguments])
        return " ".join("".join(capsys.readouterr()).split())

    widths = ", ".join(str(preset.hidden_size) for preset in presets.values())
    assert f"[{', '.join(presets)}, extra]" in printed("dmn", "--help")
    assert f"[{widths}, 7]" in printed("dmn", "--help")
    assert "extra" not in printed("recosa", "--help")
    assert "invalid choice: 'extra'" in printed("recosa", "--preset", "extra")
    command = "train", "dmn", "--data", files["dmn"], "--out", tmp_path, "--preset"
    fastmc(*command, "extra")
    assert Checkpoint(tmp_path).settings == extra
    fastmc(*command, "extra", "--resume")
    assert "cannot change" in fastmc(*command, "small", "--resume", fails=True)


def test_importing_the_library_loads_nothing_of_the_recipes():
    code = "import sys, fastmc; fastmc.models.DMN; print(*sys.modules)"
    loaded = set(
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    )
    assert not loaded & {"fastmc.recipes", "rich", "safetensors", "matplotlib", "sacrebleu"}
