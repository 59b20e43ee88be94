"""The default division between training and validation."""

import json
import re

import pytest

from fastmc.recipes import generated, split
from fastmc.recipes.checkpoint import INDEX, Checkpoint
from fastmc.recipes.readers.babi import read_babi
from fastmc.recipes.readers.dialogues import read_dialogues
from fastmc.recipes.readers.squad import Question, read_squad
from tests.recipes import samples

LONG = "and the lamp in the attic has been on since the end of the winter"


def text_of(example):
    """What must not be on both sides of the split."""
    texts = [example.passage] if isinstance(example, Question) else [*example[0], example[1]]
    return re.sub(r"\W", "", " ".join(texts).lower())


def assert_divided(examples):
    training, validation = split.without_repeats(examples)
    assert sorted(map(id, training + validation)) == sorted(map(id, examples))
    assert len(validation) == pytest.approx(len(examples) / 10, rel=0.1)
    assert not {*map(text_of, training)} & {*map(text_of, validation)}


@pytest.mark.parametrize(
    ("read", "header", "write_one"),
    [
        (read_dialogues, "", "Is lamp {0} on ? __eou__ Lamp {0} is off . __eou__\n".format),
        (read_dialogues, "Context,Utterance\n", "Is lamp {0} on ?,Lamp {0} is off .\n".format),
        (read_dialogues, "", "1 Lamp {0} is on .\n2 What is on ?\tlamp\t1\n".format),
        (read_babi, "", "1 Lamp {0} is on .\n2 What is on ?\tlamp\t1\n".format),
        (read_squad, "", lambda n: samples.squad([Question(f"Lamp {n} is on .", "What?", (str(n),), 5)])),
    ],
    ids=["dailydialog", "ubuntu", "babi-dialogue", "babi", "squad"],
)
def test_a_second_copy_in_another_spelling_stays_with_the_first(write, read, header, write_one):
    text = "".join(map(write_one, range(20)))
    assert_divided(read(write(header + text + text.replace("Lamp", "LAMP").replace(" .", "!"))))


def test_a_copy_of_a_dialogue_is_known_despite_an_edited_turn(write):
    lines = [f"Hello {n} __eou__ Lamp {n} {LONG} __eou__ Yes {LONG} __eou__\n" for n in range(10)]
    training, validation = split.without_repeats(
        read_dialogues(write("".join(lines) + lines[0].replace("Hello", "Hi")))
    )
    assert [example.context[0] for example in training if example.group == 10 and example.context[1:]] == ["Hi 0"]
    assert not any(example.response.startswith("Yes") for example in validation if example.group == 10)


def test_a_shared_greeting_does_not_tie_dialogues_together(write):
    lines = (f"Hello __eou__ Hi __eou__ Lamp {n}? __eou__ Yes __eou__\n" for n in range(60))
    assert_divided(read_dialogues(write("".join(lines))))


def test_words_that_differ_in_a_vowel_sign_are_not_copies():
    examples = [Question(passage, "?", group=group) for group, passage in enumerate(["काम", "घर", "कम"])]
    assert split.without_repeats(examples) == (examples[:2], examples[2:])


def test_data_that_is_all_repeats_is_named(write, capsys):
    training, validation = split.without_repeats(read_babi(write("1 A ran.\n2 Who?\tA\t1\n" * 4)))
    assert (len(training), len(validation)) == (3, 1)
    assert "validation only repeats training" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("read", "name"),
    [
        (read_dialogues, "dialogue/dailydialog/dialogues_train.txt.gz"),
        (read_babi, "babi/en-10k/qa4_two-arg-relations_train.txt.gz"),
        (read_squad, "squad/train-v1.1.subset-plus.json.gz"),
    ],
)
def test_public_files_are_divided_without_repeats(data, read, name):
    assert_divided(read(data / name))


def test_a_run_from_before_revisions_resumes_on_its_own_split(fastmc, write, tmp_path):
    command = "train", "dmn", "--data", write(samples.babi(generated.stories(30)) * 2), *samples.TINY
    old, whole, new = (tmp_path / name for name in ("old", "whole", "new"))
    fastmc(*command, "--out", old, "--epochs", 1, "--revision", 1)
    index = json.loads((old / INDEX).read_text())
    del index["settings"]["revision"]
    (old / INDEX).write_text(json.dumps(index))
    fastmc(*command, "--out", old, "--epochs", 2, "--resume")
    fastmc(*command, "--out", whole, "--epochs", 2, "--revision", 1)
    fastmc(*command, "--out", new, "--epochs", 1)
    assert Checkpoint(old).progress == Checkpoint(whole).progress
    assert Checkpoint(old).progress.data != Checkpoint(new).progress.data
    assert "--revision 1, which cannot change" in fastmc(
        *command, "--out", old, "--resume", "--revision", 2, fails=True
    )
