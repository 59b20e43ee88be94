import json

import pytest

from fastmc.cli import main
from fastmc.recipes import generated
from tests.recipes import samples


@pytest.fixture
def fastmc(capsys):
    """Run a command in this process, and return its output, or with `fails` its error message.

    The standard error of the latest command is in `fastmc.stderr`.
    """

    def run(*arguments, fails=False):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        out, run.stderr = capsys.readouterr()
        assert status == int(fails), run.stderr
        return run.stderr if fails else json.loads(out) if "--json" in arguments else out

    return run


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """A small generated file for each model."""
    folder = tmp_path_factory.mktemp("files")
    texts = {
        "dmn": samples.babi(generated.stories(100)),
        "bidaf": samples.squad(generated.questions(60)),
        "recosa": samples.daily_dialog(generated.dialogues(50)),
    }
    for name, text in texts.items():
        (folder / name).write_text(text)
    return {name: folder / name for name in texts}


@pytest.fixture(scope="session")
def runs(files, tmp_path_factory):
    """A folder with a run of one epoch for each model."""
    folder = tmp_path_factory.mktemp("runs")
    for name, data in files.items():
        command = "train", name, "--data", data, "--out", folder / name, *samples.TINY, "--epochs", 1
        assert main([*map(str, command)]) == 0
    return folder


@pytest.fixture
def write(tmp_path):
    def written(text, name="data"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return written
