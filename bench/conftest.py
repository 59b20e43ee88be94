"""The benchmarks' options, and the fixture that times fastmc and its peers in turns."""

import statistics
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import pytest
import torch

import fastmc
from fastmc.benchmarks import measure
from fastmc.benchmarks.workloads import Setting
from fastmc.runtime import noise, timing

Compare = Callable[..., None]
ROUND_SECONDS = 0.05  # A contender is called repeatedly for about this long in each round.
SLOW_CALL_SECONDS = 0.3  # A comparison with a slower call gets three rounds.
_RESULT_LINES = pytest.StashKey[list[str]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--device", default="cpu", choices=["cpu", "cuda"])
    parser.addoption("--dtype", default="float32", choices=["float32", "float16", "bfloat16"])
    parser.addoption("--no-compile", action="store_true", help="leave out the torch.compile peers")
    parser.addoption("--seed", type=int, default=0, help="for the sequence lengths and the values")
    parser.addoption("--squad", type=Path, help="a SQuAD file, whose questions the pretrained encoder embeds")


def pytest_configure(config: pytest.Config) -> None:
    measure.spare_the_peers()  # This hook runs before any of torch's threads start.
    config.stash[_RESULT_LINES] = []


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    terminalreporter.section("median milliseconds of every contender")
    for line in config.stash[_RESULT_LINES]:
        terminalreporter.line(line)


def pytest_benchmark_update_json(config: pytest.Config, output_json: dict[str, Any]) -> None:
    """Describe the hardware and versions, and drop whatever names the machine or its folders."""
    output_json["machine_info"] = {
        "hardware": measure.hardware(config.getoption("device")),
        "dtype": config.getoption("dtype"),
        "fastmc": fastmc.__version__,
        "torch": torch.__version__,
        "python": output_json["machine_info"]["python_version"],
    }
    output_json["commit_info"] = {}


@pytest.fixture(autouse=True)
def _seeded(pytestconfig: pytest.Config) -> None:
    torch.manual_seed(pytestconfig.getoption("seed"))


@pytest.fixture(scope="session")
def setting(pytestconfig: pytest.Config) -> Setting:
    return Setting(pytestconfig.getoption("device"), getattr(torch, pytestconfig.getoption("dtype")))


@pytest.fixture
def cpu_float32(setting: Setting) -> None:
    if setting != Setting():
        pytest.skip("this benchmark is for a CPU in float32")


@pytest.fixture
def compare(benchmark: Any, setting: Setting, pytestconfig: pytest.Config) -> Compare:
    """Times the contenders of one comparison in turns, so that drift in the machine's speed reaches all alike.

    pytest-benchmark times fastmc. The peers are timed before each of its rounds, and stored in `extra_info`.
    """

    def run(
        group: str,
        name: str,
        calls: Mapping[str, timing.Timed],
        *,
        extras: Collection[str] = (),  # contenders that are shown for scale, and are never the baseline
        pause: float = 0.0,  # seconds for the previous contender's threads to stop spinning
        rounds: int = 5,
        **facts: float,
    ) -> None:
        def repeats_for(contender: str) -> int:
            time.sleep(pause)  # Beside spinning threads a call looks slow, and would get too few repeats.
            return timing.repeats_for(calls[contender], [setting.device], ROUND_SECONDS)

        repeats = {key: repeats_for(key) for key in calls if key not in extras}
        samples: dict[str, list[float]] = {key: [] for key in repeats if key != measure.OURS}

        def settle(contender: str) -> None:
            if pause:
                time.sleep(pause)
                if repeats[contender] > 1:
                    calls[contender]()  # wakes its own threads

        def time_peers() -> None:
            for peer, times in samples.items():
                settle(peer)
                times.append(timing.seconds(calls[peer], [setting.device], repeats[peer]))
            settle(measure.OURS)

        time_peers()
        if any(times[0] > SLOW_CALL_SECONDS for times in samples.values()):
            rounds = 3
        ours = calls[measure.OURS], [setting.device], repeats[measure.OURS]
        benchmark.group = group
        with noise.watched() as conditions:
            benchmark.pedantic(lambda: timing.seconds(*ours), setup=time_peers, rounds=rounds)
            per_call = benchmark.stats.stats.data
            for times in per_call, *samples.values():
                noise.note_rounds(times)
        per_call[:] = [total / repeats[measure.OURS] for total in per_call]
        seconds = {measure.OURS: statistics.median(per_call)}
        seconds |= {peer: statistics.median(times[1:]) for peer, times in samples.items()}
        # The extras come last: a naive form frees gigabytes, and the next call would pay to fault memory back in.
        seconds |= timing.median_seconds({key: calls[key] for key in extras}, [setting.device], rounds=3)
        doubt = conditions.doubt()
        benchmark.extra_info.update(name=name, seconds=seconds, extras=list(extras), facts=facts, doubt=doubt)
        listed = ", ".join(f"{contender} {value * 1e3:.4g}" for contender, value in seconds.items())
        pytestconfig.stash[_RESULT_LINES].append(f"{name}: {listed}" + (f"; {doubt}" if doubt else ""))

    return run
