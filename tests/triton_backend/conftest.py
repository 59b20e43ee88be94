import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def pytest_runtest_setup(item):
    if importlib.util.find_spec("triton") is None:
        pytest.skip("Triton is not installed")


@pytest.fixture
def fake_gpu():
    """`fake_driver.fake_gpu`. One process can use either the compiler or the interpreter, never both."""
    if os.environ.get("TRITON_INTERPRET") == "1":
        pytest.skip("the compiler's tests need a run without --target triton")
    from tests.triton_backend.fake_driver import fake_gpu

    return fake_gpu


@pytest.fixture
def interpreted():
    """Runs Python with the given arguments in a process of its own, for the interpreter, and returns its output."""

    def run(*args):
        environment = {**os.environ, "TRITON_INTERPRET": "1"}
        done = subprocess.run([sys.executable, *args], cwd=ROOT, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run
