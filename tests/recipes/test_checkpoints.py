import errno
import hashlib
import itertools
import json
import os
import shutil
from unittest import mock

import numpy as np
import pytest
import torch

from fastmc.cli import main
from fastmc.recipes import checkpoint, generated, split, start, training
from fastmc.recipes.readers.babi import read_babi
from fastmc.recipes.readers.cloze import read_cloze
from fastmc.recipes.readers.dialogues import read_dialogues
from tests.recipes.samples import TINY, cloze


class Killed(BaseException):
    pass


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def command(files):
    return ["train", "dmn", "--data", str(files["dmn"]), *map(str, TINY), "--batch-size", "45", "--epochs", "2"]


@pytest.fixture(scope="module")
def finished(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    assert main([*command, "--out", str(folder)]) == 0
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def test_a_run_killed_at_any_write_resumes_to_the_same_bits(command, finished, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "SAVE_SECONDS", -1)  # A checkpoint is then written before every training step.
    for moment in itertools.count():
        folder = tmp_path / str(moment)
        # `fsync` runs just before and just after each rename, so a failure in it can stand for a kill at either point.
        with mock.patch.object(os, "fsync", side_effect=[None] * moment + [Killed]):
            try:
                main([*command, "--out", str(folder)])
                break
            except Killed:
                pass
        with mock.patch.object(os, "fsync"):
            assert main([*command, "--out", str(folder), "--resume"]) == 0
        assert contents(folder) == contents(finished), moment
    assert moment > 20


def test_resuming_with_more_epochs_equals_one_long_run(fastmc, command, run, tmp_path):
    fastmc(*command, "--out", run, "--epochs", 3, "--resume")
    fastmc(*command, "--out", tmp_path / "long", "--epochs", 3)
    assert contents(run) == contents(tmp_path / "long")


def test_the_kept_weights_are_those_of_the_best_validation(fastmc, files, command, tmp_path):
    fastmc(*command, "--out", tmp_path, "--valid", files["dmn"], "--epochs", 30, "--patience", 1)
    progress = checkpoint.Checkpoint(tmp_path).progress
    assert progress.best_epoch == len(progress.history) - 1 < 29
    scores = fastmc("evaluate", tmp_path, "--data", files["dmn"], "--json")
    assert scores == pytest.approx({**progress.history[-2]["valid"], "examples": 100})


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ([], "already holds a run: add --resume"),
        (["--resume", "--hidden-size", 5], "started with --hidden-size 12, which cannot change to 5"),
        (["--resume", "--valid", "DATA"], "trained on other examples"),
    ],
)
def test_an_earlier_run_is_never_overwritten(fastmc, files, command, finished, run, extra, message):
    extra = [files["dmn"] if argument == "DATA" else argument for argument in extra]
    assert message in fastmc(*command, "--out", run, *extra, fails=True)
    assert contents(run) == contents(finished)


def test_a_folder_in_use_or_with_orphaned_weights_is_refused(fastmc, command, run):
    with checkpoint.claim(run, resume=True):
        assert "another run is training" in fastmc(*command, "--out", run, "--resume", fails=True)
    assert "holds a dmn run" in fastmc("train", "recosa", "--out", run, "--resume", fails=True)
    (run / checkpoint.INDEX).unlink()
    assert "but no checkpoint.json" in fastmc(*command, "--out", run, "--resume", fails=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda index: index.update(format=2), "reads format 1: upgrade fastmc"),
        (lambda index: index.update(model="gpt"), "model is 'gpt'"),
        (lambda index: index.pop("vocabularies"), 'has no "vocabularies"'),
        (lambda index: index["sizes"].clear(), "does not describe a model"),
        (lambda index: index["sizes"].update(answer_length=10**9), "does not fit checkpoint.json"),
        (lambda index: index["settings"].update(passes="3"), "--passes is '3', but must be of type int"),
        (lambda index: index["files"].update(weights="../weights-1.safetensors"), "must be a name like"),
        (lambda index: index["progress"].update(best_epoch=9), "does not fit its history"),
    ],
)
def test_a_wrong_index_is_explained(fastmc, files, run, change, message):
    index = json.loads((run / checkpoint.INDEX).read_text())
    change(index)
    (run / checkpoint.INDEX).write_text(json.dumps(index))
    assert message in fastmc("evaluate", run, "--data", files["dmn"], fails=True)


@pytest.mark.parametrize("pattern", ["checkpoint.json", "weights-*", "state-*"])
def test_a_truncated_file_is_explained(fastmc, command, run, pattern):
    (path,) = run.glob(pattern)
    path.write_bytes(path.read_bytes()[:-40])
    stderr = fastmc(*command, "--out", run, "--resume", fails=True)
    assert path.name in stderr
    assert "cut short" in stderr


def test_weights_that_training_replaces_meanwhile_are_followed(fastmc, files, command, tmp_path):
    fastmc(*command, "--out", tmp_path, "--epochs", 1)
    opened = checkpoint.Checkpoint(tmp_path)
    old = tmp_path / opened.files["weights"]
    fastmc(*command, "--out", tmp_path, "--epochs", 3, "--resume")
    assert not old.exists()
    latest = checkpoint.Checkpoint(tmp_path)
    torch.testing.assert_close(*(saved.recipe(torch.device("cpu")).model.state_dict() for saved in (opened, latest)))
    (tmp_path / latest.files["weights"]).unlink()
    assert latest.files["weights"] in fastmc("evaluate", tmp_path, "--data", files["dmn"], fails=True)


@pytest.mark.parametrize(
    ("content", "steps"), [(b"", []), (b"step,loss\n1,2.5\n2,", [1]), (b"1,2.5\r\n\0\xff\n3,1e-05\n4,1.", [1, 3])]
)
def test_a_cut_loss_file_keeps_its_whole_lines(fastmc, command, run, content, steps):
    (run / checkpoint.LOSSES).write_bytes(content)
    fastmc(*command, "--out", run, "--epochs", 3, "--resume")
    assert f"losses.csv lacks {4 - len(steps)} steps" in fastmc.stderr
    rows = (run / checkpoint.LOSSES).read_text().splitlines()
    assert [row.split(",")[0] for row in rows] == ["step", *map(str, steps), "5", "6"]


@pytest.mark.parametrize("name", ["losses.csv", "state-6.safetensors", "checkpoint.json"])
def test_a_full_disk_is_named_and_leaves_the_last_checkpoint_alone(fastmc, command, finished, run, monkeypatch, name):
    def sync(handle):
        if name in os.readlink(f"/proc/self/fd/{handle}"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", sync)
    stderr = fastmc(*command, "--out", run, "--epochs", 3, "--resume", fails=True)
    assert stderr.endswith(f"No space left on device: '{run / name}'\n")
    assert contents(run) | {"losses.csv": b""} == contents(finished) | {"losses.csv": b""}


@pytest.mark.parametrize("allocate", [torch.empty, np.empty, bytes])
def test_too_little_memory_names_a_setting_and_the_run_can_start_again(fastmc, command, tmp_path, allocate):
    with mock.patch.object(training.Learner, "step", side_effect=lambda *_: allocate(2**59)):
        stderr = fastmc(*command, "--out", tmp_path, fails=True)
    assert "out of memory: lower --batch-size" in stderr.splitlines()[-1]
    fastmc(*command, "--out", tmp_path, "--hidden-size", 8, "--epochs", 1)
    assert checkpoint.Checkpoint(tmp_path).recipe(torch.device("cpu")).settings.hidden_size == 8


def test_a_model_larger_than_the_memory_is_refused_before_it_is_built(fastmc, files, tmp_path):
    sizes = "--hidden-size", 8192, "--feedforward-size", 65536, "--blocks", 2
    with mock.patch.object(os, "sysconf", {"SC_PHYS_PAGES": 2**22, "SC_PAGE_SIZE": 4096}.get):
        stderr = fastmc("train", "recosa", "--data", files["recosa"], "--out", tmp_path, *TINY, *sizes, fails=True)
    assert "GiB to train, so lower --hidden-size" in stderr
    assert not contents(tmp_path)


def test_examples_have_the_digest_that_stored_runs_expect(write):
    data = write("1 A ran.\n2 Who?\tA\t1\n")
    for read, stored in [
        (read_babi, "1(('A ran.',), 'Who?', ('A',), (0,), 1)"),
        (read_dialogues, "1(('A ran.', 'Who?'), 'A', (0,), 1)"),
    ]:
        assert start._digest(read(data)) == hashlib.sha256(stored.encode()).hexdigest()


@pytest.fixture
def scattered_cloze(write):
    """A file of 30 questions, in which each of ten URLs returns every tenth question."""
    questions = generated.questions(30, cloze=True)
    return write("".join(cloze(question._replace(id=index % 10)) for index, question in enumerate(questions)))


def test_the_default_split_never_divides_the_questions_of_one_url(scattered_cloze):
    training_split, validation = start._default_split(read_cloze(scattered_cloze), None)
    assert (len(training_split), len(validation)) == (27, 3)
    assert not {question.id for question in training_split} & {question.id for question in validation}


@pytest.mark.parametrize("in_file_order", [False, True], ids=["0.2.0", "0.1.0"])
def test_a_cloze_run_resumes_on_the_split_that_it_started_with(fastmc, scattered_cloze, tmp_path, in_file_order):
    command = "train", "bidaf", "--head", "cloze", "--data", scattered_cloze, "--out", tmp_path / "run", *TINY
    with mock.patch.object(split, "by_group", list if in_file_order else split.by_group):
        fastmc(*command, "--epochs", 1, "--revision", 1)
    fastmc(*command, "--epochs", 2, "--resume")
    assert len(checkpoint.Checkpoint(tmp_path / "run").progress.history) == 2


def test_a_checkpoint_from_before_a_setting_existed_gets_its_default(runs, tmp_path):
    run = shutil.copytree(runs / "bidaf", tmp_path / "run")
    index = json.loads((run / checkpoint.INDEX).read_text())
    del index["settings"]["init"]
    (run / checkpoint.INDEX).write_text(json.dumps(index))
    assert checkpoint.Checkpoint(run).settings.init == "torch"


def test_pickled_weights_are_refused(fastmc, files, run):
    (path,) = run.glob("weights-*")
    torch.save(checkpoint.Checkpoint(run).recipe(torch.device("cpu")).model.state_dict(), path)
    assert "is damaged" in fastmc("evaluate", run, "--data", files["dmn"], fails=True)
