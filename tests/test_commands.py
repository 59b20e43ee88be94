"""`fastmc info`, `check` and `bench`."""

import subprocess
import sys

import pytest
import torch

import fastmc
from fastmc import backends
from fastmc.benchmarks import measure, workloads
from fastmc.cli import main


@pytest.fixture(autouse=True)
def ordinary_allocator(monkeypatch):
    monkeypatch.setattr(measure, "spare_the_peers", lambda: None)  # Its allocator settings would outlast the test.


def test_info_names_versions_and_every_backend():
    sections = subprocess.check_output([sys.executable, "-m", "fastmc", "info"], text=True).split("\n\n")
    versions, facts = (dict(x.split(maxsplit=1) for x in text.splitlines() if " " in x) for text in sections[:2])
    assert (versions["fastmc"], versions["torch"]) == (fastmc.__version__, torch.__version__)
    assert {*backends.KERNELS, "torch", "reference"} <= set(facts)
    assert "baseline" in facts["cpu"]


def test_check_passes(capsys):
    assert main(["check"]) == 0
    output = capsys.readouterr().out
    assert all(op in output for op in backends.cpu.OPS)


@pytest.mark.parametrize("factor", [1.001, torch.nan])
def test_check_fails_on_a_wrong_gradient(capsys, monkeypatch, factor):
    launcher = backends.launcher("cpu", "masked_attention")
    backward = launcher.backward
    monkeypatch.setattr(launcher, "backward", lambda *args: (backward(*args), args[-1].key.mul_(factor)))
    assert main(["check"]) == 1
    mismatches = [line.split()[0] for line in capsys.readouterr().out.splitlines() if "MISMATCH" in line]
    assert mismatches == ["masked_attention"] * 3


def test_bench_prints_and_saves_a_row(capsys, tmp_path):
    table = tmp_path / "table.md"
    table.write_text("earlier results\n")
    assert main(["bench", "decode", "--device", "cpu", "--output", str(table)]) == 0
    [row] = [line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("decode")]
    assert float(row[4].removesuffix("x")) == pytest.approx(float(row[3]) / float(row[2]), abs=0.06, rel=0.05)
    assert float(row[5]) < 1e-5
    assert table.read_text().startswith("earlier results\n")
    assert f"| {' | '.join(row[:6])} |" in table.read_text()


def test_bench_names_an_unknown_workload(capsys):
    assert main(["bench", "bidaff"]) == 1
    assert "'bidaff'" in capsys.readouterr().err


@pytest.mark.parametrize("name", workloads.names_for("cpu"))
def test_peers_compute_what_the_op_does(name):
    work = workloads.WORKLOADS[name].build(workloads.Setting(), batch=2 if name != "long-causal" else 1)
    assert measure.error(work, training=False) < 1e-5
    assert measure.error(work, training=True) < 1e-5
    for peer, call in {**work.peers, **work.extras}.items():
        if not work.random and peer != "padded":
            torch.testing.assert_close(call(), work.ours(), rtol=1e-4, atol=1e-4)
