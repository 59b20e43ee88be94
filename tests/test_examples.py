"""The scripts in `examples/` run."""

import runpy
import sys
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"


def test_patch_and_ship(tmp_path, monkeypatch, capsys):
    path = tmp_path / "tagger.onnx"
    monkeypatch.setattr(sys, "argv", ["patch_and_ship.py", str(path)])
    runpy.run_path(str(EXAMPLES / "patch_and_ship.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "% of the step" in printed
    assert f"{path} agrees" in printed
