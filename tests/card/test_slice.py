"""Runs the quick tests in `inside`, which need a process of their own. `scripts/test-card` runs them all."""

import subprocess
import sys

import pytest

from tests.card import build
from tests.emulator.build import ROOT


def on_the_card(*arguments):
    if reason := build.obstacle():
        pytest.skip(reason)
    done = subprocess.run([sys.executable, "-m", "tests.card", *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_quick_tests_pass_on_the_simulated_card():
    assert " passed" in on_the_card("-m", "pytest", "--quiet", "-p", "no:cacheprovider", "tests/card/inside")


def test_info_says_why_an_old_card_is_refused():
    assert "need compute capability 8.0, and cuda:0 has 7.5" in on_the_card("--arch", "75", "-m", "fastmc", "info")
