"""Whole models, with and without the kernels."""

import pytest

from bench import dien, models
from bench.conftest import Record
from fastmc.benchmarks.workloads import Setting


@pytest.mark.parametrize("form", models.FORMS)
@pytest.mark.parametrize("name", models.MODELS)
def test_training_step(record: Record, setting: Setting, name: str, form: str) -> None:
    step = models.training_step(name, form, setting)
    record(step, f"model: {name} training step", contender=form, extra=form == "stock, unpacked")


@pytest.mark.parametrize("form", ["fastmc", "stock"])
@pytest.mark.parametrize("package", dien.PACKAGES)
def test_patched_dien(record: Record, setting: Setting, package: str, form: str) -> None:
    try:
        step = dien.training_steps(package, setting.device)[form]
    except ModuleNotFoundError as error:
        pytest.skip(f"{error}; see tests/requirements-no-deps.txt")
    record(step, f"model: DIEN training step, {package}, after `patch`", contender=form, extra=False)


@pytest.mark.parametrize("form", ["fastmc", "recomputing the prefix"])
def test_generation(record: Record, setting: Setting, form: str) -> None:
    record(
        models.generation(form == "fastmc", setting),
        "model: ReCoSa generation on the cache",
        contender=form,
        extra=False,
    )
