"""Options for the benchmarks, and the one way in which they time a call."""

from collections.abc import Callable
from typing import Any

import pytest
import torch

import fastmc
from fastmc.benchmarks import measure
from fastmc.benchmarks.workloads import Setting

Record = Callable[..., None]


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--device", default="cpu", choices=["cpu", "cuda"])
    parser.addoption("--dtype", default="float32", choices=["float32", "float16", "bfloat16"])
    parser.addoption("--no-compile", action="store_true", help="leave out the torch.compile peers")


def setting_of(config: pytest.Config) -> Setting:
    return Setting(config.getoption("device"), getattr(torch, config.getoption("dtype")))


def pytest_benchmark_update_json(config: pytest.Config, output_json: dict[str, Any]) -> None:
    """Keep what the report needs, and nothing that names the machine or its folders."""
    output_json["machine_info"] = {
        "hardware": measure.hardware(config.getoption("device")),
        "dtype": config.getoption("dtype"),
        "fastmc": fastmc.__version__,
        "torch": torch.__version__,
        "python_version": output_json["machine_info"]["python_version"],
    }
    output_json["commit_info"] = {}
    for result in output_json["benchmarks"]:
        result["stats"].pop("data", None)


@pytest.fixture(scope="session")
def setting(request: pytest.FixtureRequest) -> Setting:
    measure.keep_memory_warm()
    return setting_of(request.config)


@pytest.fixture(scope="session")
def limits(setting: Setting) -> measure.Limits:
    return measure.Limits.measure(setting.device, setting.dtype)


@pytest.fixture
def record(benchmark: Any, setting: Setting) -> Record:
    """record(call, group, **facts) times `call`, to the end of its work on the device."""

    def run(call: measure.Timed, group: str, **facts: object) -> None:
        repeats = measure.repeats_for(call, setting.device, 0.05)
        benchmark.group = group
        benchmark.extra_info.update(facts, calls_per_round=repeats)
        benchmark.pedantic(measure.repeated, (call, setting.device, repeats), rounds=9)
        stats = benchmark.stats.stats
        stats.data[:] = [seconds / repeats for seconds in stats.data]

    return run
