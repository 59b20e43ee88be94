"""Each op beside the fastest PyTorch form: at the papers' sizes, at ten times their lengths, and at other sizes."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import pytest
import torch

from bench.conftest import Compare
from bench.memory import STRETCH, STRETCHED
from fastmc.benchmarks import measure, workloads
from fastmc.benchmarks.workloads import RESPONSES, STORIES, WORKLOADS, Setting, Workload, exactly, names_for


@pytest.fixture(scope="session")
def limits(setting: Setting) -> measure.Limits:
    return measure.Limits.measure(setting.device, setting.dtype)


@pytest.mark.parametrize(("name", "label"), [(name, label) for name, row in WORKLOADS.items() for label in row.passes])
def test_op(
    compare: Compare, pytestconfig: pytest.Config, setting: Setting, limits: measure.Limits, name: str, label: str
) -> None:
    if name not in names_for(setting.device):
        pytest.skip("this workload is for a GPU")
    torch.compiler.reset()
    work, training = WORKLOADS[name].build(setting), label == "training"
    with torch.set_grad_enabled(training):
        error = measure.error(work, training)
        assert error < 100 * torch.finfo(setting.dtype).eps, "a wrong result is not worth timing"
        calls = measure.contenders(work, training, compile=not pytestconfig.getoption("no_compile"), extras=True)
        floor_ms = 1e3 * limits.floor(work, training)
        compare("ops", f"{name}, {label}", calls, extras=work.extras, error=error, floor_ms=floor_ms)


@pytest.mark.parametrize("name", STRETCHED)
def test_growth(compare: Compare, setting: Setting, name: str) -> None:
    """Times a training call at the usual lengths, and at ten times those."""
    with torch.random.fork_rng(devices=[]):
        usual = WORKLOADS[name].build(setting)
    long = WORKLOADS[name].build(dataclasses.replace(setting, stretch=STRETCH))
    usual_call, long_call = (measure.contenders(work, True, compile=False)[measure.OURS] for work in (usual, long))
    calls = {measure.OURS: long_call, "usual lengths": usual_call}
    compare("growth", name, calls, extras=["usual lengths"], rounds=3, arithmetic_growth=long.flops / usual.flops)


class Size(NamedTuple):
    batch: int
    width: int  # the hidden size, the width or the head size
    dtype: torch.dtype = torch.float32
    threads: int | None = None  # None leaves torch's setting


SIZES = {
    "1 x 8": Size(1, 8),
    "1 x 512": Size(1, 512),
    "32 x 512": Size(32, 512),
    "512 x 8": Size(512, 8),
    "32 x 80, one thread": Size(32, 80, threads=1),
    "32 x 80, bfloat16": Size(32, 80, torch.bfloat16),
}
FAMILIES: dict[str, Callable[[Setting, int, int], Workload]] = {
    "Similarity": workloads.similarity,
    "Bi-attention": partial(workloads.bi_attention, mode="max"),
    "Gated GRU": partial(workloads.gated_gru, mode="dmn", steps=STORIES),
    "Episodic memory": workloads.episodic_memory,
    "BiLSTM": partial(workloads.encoder, kind="LSTM", steps=STORIES),
    "BiLSTM, one step": partial(workloads.encoder, kind="LSTM", steps=exactly(1)),
    "Causal attention": lambda at, batch, width: workloads.attention(at, batch, None, RESPONSES, True, width=width),
}


@pytest.fixture
def _threads_restored() -> Iterator[None]:
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.usefixtures("cpu_float32", "_threads_restored")
@pytest.mark.parametrize("label", ["forward", "training"])
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("family", FAMILIES)
def test_other_size(compare: Compare, family: str, size: str, label: str) -> None:
    batch, width, dtype, threads = SIZES[size]
    torch.set_num_threads(threads or torch.get_num_threads())
    work, training = FAMILIES[family](Setting("cpu", dtype), batch, width), label == "training"
    with torch.set_grad_enabled(training):
        compare("sizes", f"{family}: {size}, {label}", measure.contenders(work, training, compile=False), rounds=3)
