"""What writing a file may replace, and what it must keep."""

import os
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

from fastmc.recipes import generated
from fastmc.recipes.output import replacing
from tests.recipes import samples

TEXTS = "Mary went to the garden.", "Where is Mary?"


@pytest.fixture
def run(runs, tmp_path):
    return shutil.copytree(runs / "dmn", tmp_path / "run")


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return path.stat().st_mode & 0o777


@pytest.mark.parametrize("flag", ["--out", "--plot"])
@pytest.mark.parametrize("pattern", ["checkpoint.json", "losses.csv", "weights-*", "state-*"])
def test_no_output_replaces_a_file_of_this_run_or_of_another(fastmc, runs, run, tmp_path, flag, pattern):
    (path,) = run.glob(pattern)
    before, link = path.read_bytes(), tmp_path / "link.png"
    link.symlink_to(path)
    for folder in (run, runs / "dmn"):
        for target in (path, link):
            assert "a run's own files" in fastmc("predict", folder, *TEXTS, flag, target, fails=True)
    assert path.read_bytes() == before


def test_a_run_s_file_is_safe_where_its_link_leads(fastmc, run, tmp_path):
    (weights,) = run.glob("weights-*")
    weights.symlink_to(weights.rename(tmp_path / "stored"))
    assert "a run's own files" in fastmc("predict", run, *TEXTS, "--out", tmp_path / "stored", fails=True)


def test_other_files_may_go_in_a_run_s_folder(fastmc, run):
    fastmc("predict", run, *TEXTS, "--out", run / "answers.jsonl")
    assert '"answer"' in (run / "answers.jsonl").read_text()
    assert mode(run / "answers.jsonl") == 0o644


def test_no_output_replaces_the_other_or_a_question_in_a_folder(fastmc, run, write, tmp_path):
    both = tmp_path / "both.svg"
    assert "would replace --out" in fastmc("predict", run, *TEXTS, "--out", both, "--plot", both, fails=True)
    question = write(samples.cloze(generated.questions(1, cloze=True)[0]), "a.question")
    assert "would replace --data" in fastmc("predict", run, "--data", tmp_path, "--out", question, fails=True)


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write any file")
def test_a_read_only_file_is_refused(fastmc, run, write):
    (out := write("earlier")).chmod(0o444)
    assert "is read-only" in fastmc("predict", run, *TEXTS, "--out", out, fails=True)


@pytest.mark.parametrize("flag", ["--out", "--plot"])
@pytest.mark.parametrize("permissions", [0o600, 0o664])
def test_a_replaced_file_keeps_its_permissions(fastmc, run, write, flag, permissions):
    (out := write("", "out.svg")).chmod(permissions)
    fastmc("predict", run, *TEXTS, flag, out)
    assert out.read_text()
    assert mode(out) == permissions


def test_a_private_run_stays_private_when_it_resumes(fastmc, files, run):
    for path in run.iterdir():
        path.chmod(0o600)
    (run / ".checkpoint.json.0123abcd.partial").write_text("left by a killed run")
    fastmc("train", "dmn", "--data", files["dmn"], "--out", run, "--epochs", 2, "--resume")
    assert [mode(path) for path in run.iterdir()] == [0o600] * 4


def test_two_writers_do_not_mix_and_their_unfinished_files_are_private(write, tmp_path):
    (out := write("")).chmod(0o600)
    with replacing(out) as first, replacing(out) as second:
        first.write(b"first")
        second.write(b"the second")
        assert sorted(mode(path) for path in tmp_path.iterdir()) == [0o600, 0o700, 0o700]
    assert out.read_text() == "first"


def test_a_stream_that_leads_to_a_file_is_added_to(write):
    log = write("earlier\n")
    with log.open("ab") as opened, replacing(Path(f"/dev/fd/{opened.fileno()}")) as stream:
        stream.write(b"later\n")
    assert log.read_text() == "earlier\nlater\n"


@pytest.mark.parametrize("name", samples.MODELS)
def test_a_plot_of_any_text_is_valid_svg(fastmc, runs, tmp_path, name):
    odd = "a \uffff \ufffe \x01 \x85 \udc80 --> ]]> & b"
    fastmc("predict", runs / name, odd, odd + "?", "--plot", tmp_path / "plot.svg")
    assert ElementTree.parse(tmp_path / "plot.svg").getroot().tag.endswith("svg")
