"""Each script in `examples/` passes its own comparison with stock torch, and really runs the kernels that it shows."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from tests.nn.comparing import launches  # noqa: F401

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs a script as a program, and returns what it printed."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_patch_and_ship(run, tmp_path):
    path = tmp_path / "tagger.onnx"
    printed = run("patch_and_ship.py", str(path))
    assert "% of the step" in printed
    assert f"{path} agrees" in printed


def test_dien(run, launches):  # noqa: F811
    printed = run("dien.py")
    first, last = map(float, re.search(r"FusedDIEN: the loss went from (\S+) to (\S+)", printed).groups())
    assert last < 0.8 * first
    assert "agree with stock torch" in printed
    assert launches["gated_gru", "backward"] == launches["recurrent", "backward"] == 20


def test_streaming(run, launches):  # noqa: F811
    assert run("streaming.py").count("with stock torch") == 3
    assert launches["recurrent", "forward"] >= 100


def test_skip_padding(run, launches):  # noqa: F811
    printed = run("skip_padding.py")
    assert "swapped encoder: torch.nn.TransformerEncoder without padding" in printed
    assert "agree with stock torch" in printed
    assert launches["varlen_attn", "backward"] > 0


def test_serve_frozen(run, launches):  # noqa: F811
    printed = run("serve_frozen.py")
    assert float(re.search(r"int8: accuracy (\S+),", printed)[1]) > 0.9
    assert launches["frozen_linear", "forward"] > 20


def test_custom_cell(run, launches):  # noqa: F811
    assert "agree with the plain loop" in run("custom_cell.py")
    assert launches["scan", "backward"] == 1


def test_the_readme_lists_every_script():
    listed = re.findall(r"\]\((\w+\.py)\)", (EXAMPLES / "README.md").read_text(encoding="utf-8"))
    assert sorted(listed) == sorted(path.name for path in EXAMPLES.glob("*.py"))
