"""Whole training steps, optimiser included: two outside DIEN packages, and our three models."""

import pytest

from bench import dien, models
from bench.conftest import Compare
from fastmc.benchmarks.measure import OURS
from fastmc.benchmarks.workloads import Setting


@pytest.mark.parametrize("package", dien.PACKAGES)
def test_patched_dien(compare: Compare, setting: Setting, package: str) -> None:
    try:
        steps = dien.training_steps(package, setting.device)
    except ModuleNotFoundError as error:
        pytest.skip(f"{error}; see tests/requirements-no-deps.txt")
    compare("models", f"DIEN from {package}", {OURS: steps["fastmc"], "torch": steps["stock"]})


@pytest.mark.parametrize("name", models.MODELS)
def test_training_step(compare: Compare, setting: Setting, name: str) -> None:
    compare("models", f"`fastmc.models`: {name}", models.training_steps(name, setting))
