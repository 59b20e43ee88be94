import itertools
import json
import os
import shutil
from unittest import mock

import pytest
import torch

from fastmc.cli import main
from fastmc.recipes import checkpoint, training
from tests.recipes.samples import TINY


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
    monkeypatch.setattr(training, "SAVE_SECONDS", -1)  # inside epochs too
    for moment in itertools.count():
        folder = tmp_path / str(moment)
        # Each file is synced before it takes its name, and its folder after.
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
    said = fastmc(*command, "--out", run, "--resume", fails=True)
    assert path.name in said
    assert "cut short" in said


def test_pickled_weights_are_refused(fastmc, files, run):
    (path,) = run.glob("weights-*")
    torch.save(checkpoint.Checkpoint(run).recipe(torch.device("cpu")).model.state_dict(), path)
    assert "is damaged" in fastmc("evaluate", run, "--data", files["dmn"], fails=True)
