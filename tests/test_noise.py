"""A benchmark, and `patch(example=...)`, say when the machine was too busy or too noisy to trust."""

import itertools
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import fastmc
from fastmc.adapters.trial import trial
from fastmc.adapters.trial.replay import Timing
from fastmc.benchmarks import measure
from fastmc.cli import main
from fastmc.runtime import noise, timing

needs_scheduler = pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="Linux keeps no waiting times")


@contextmanager
def sharing_one_core():
    """This thread shares a core with a process that never sleeps."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
        try:
            yield
        finally:
            rival.kill()
            os.sched_setaffinity(0, cores)


@needs_scheduler
def test_bench_marks_the_rows_of_a_busy_machine(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(measure, "spare_the_peers", lambda: None)
    with sharing_one_core():
        assert main(["bench", "decode", "--device", "cpu", "--output", str(tmp_path / "table.md")]) == 0
    assert "unreliable, since the machine was busy" in capsys.readouterr().out
    assert "the machine was busy" in (tmp_path / "table.md").read_text()


@needs_scheduler
def test_a_report_from_a_busy_machine_says_so_and_keeps_its_numbers():
    x = torch.randn(20, 4, 8)
    with sharing_one_core():
        report = fastmc.patch(torch.nn.GRU(8, 8), example=lambda model: model(x)[0])
    assert "the machine was busy" in report.doubt
    assert report.doubt in str(report)
    assert report.speedups[""] > 0


@pytest.mark.parametrize(("rounds", "is_noisy"), [([10, 11, 12], False), ([10, 10, 90], False), ([10, 20, 30], True)])
def test_rounds_that_differ_count_as_noise(rounds, is_noisy, monkeypatch):
    monkeypatch.setattr(noise, "_seconds_waited", dict)
    times = itertools.cycle(rounds)
    with noise.watched() as conditions:
        timing.fastest(lambda: (next(times),))
    assert ("noisy" in (conditions.doubt() or "")) == is_noisy


def test_sleeping_is_not_waiting_for_a_core():
    with noise.watched() as conditions:
        time.sleep(0.5)
    assert conditions.waiting < 0.5


def test_shares_never_add_up_to_more_than_the_step(monkeypatch):
    monkeypatch.setattr(noise, "_seconds_waited", dict)
    monkeypatch.setattr(trial, "measure", lambda *_: Timing(2.0, 1.04, 0.52))
    monkeypatch.setattr(trial, "fastest", lambda *_: [(2.0,), (1.0,)])
    layers, x = torch.nn.ModuleList(torch.nn.GRU(8, 8) for _ in range(2)), torch.randn(5, 4, 8)
    report = fastmc.patch(layers, example=lambda layers: layers[1](layers[0](x)[0])[0])
    assert (report.shares, report.speedups) == ({"0": 0.5, "1": 0.5}, {"0": 2.0, "1": 2.0})
    assert "104% of the step" in str(report)
