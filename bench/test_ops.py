"""Each op beside its peers, and at ten times the usual length."""

import dataclasses
import functools

import pytest
import torch

from bench.conftest import Record, setting_of
from bench.memory import STRETCH, STRETCHED, memory_key
from fastmc.benchmarks import measure
from fastmc.benchmarks.workloads import WORKLOADS, Setting, Workload, names_for


@functools.lru_cache(maxsize=1)
def build(name: str, setting: Setting) -> Workload:
    torch.manual_seed(0)
    torch.compiler.reset()
    return WORKLOADS[name].build(setting)


def contenders(config: pytest.Config, work: Workload, label: str) -> dict[str, measure.Timed]:
    with torch.set_grad_enabled(label == "training"):
        return measure.contenders(work, label == "training", compile=not config.getoption("no_compile"), extras=True)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if metafunc.function is test_op:
        setting = setting_of(metafunc.config)
        cases = [
            (name, label, contender)
            for name in names_for(setting.device)
            for label in WORKLOADS[name].passes
            for contender in contenders(metafunc.config, build(name, setting), label)
        ]
        metafunc.parametrize(("name", "label", "contender"), cases)


def test_op(
    request: pytest.FixtureRequest,
    record: Record,
    setting: Setting,
    limits: measure.Limits,
    name: str,
    label: str,
    contender: str,
) -> None:
    work, training = build(name, setting), label == "training"
    facts = {
        "contender": contender,
        "extra": contender in work.extras,
        "memory_key": memory_key(name, label, contender),
    }
    with torch.set_grad_enabled(training):
        if contender == measure.OURS:
            error = measure.error(work, training)
            assert error < 100 * torch.finfo(setting.dtype).eps, "a wrong result is not worth timing"
            facts |= {"error": error, "floor": limits.floor(work, training), **limits._asdict()}
        record(contenders(request.config, work, label)[contender], f"op: {name}, {label}", **facts)


@pytest.mark.parametrize("stretch", [1, STRETCH])
@pytest.mark.parametrize("name", STRETCHED)
def test_growth(record: Record, setting: Setting, name: str, stretch: int) -> None:
    work = build(name, dataclasses.replace(setting, stretch=stretch))
    record(
        measure.contenders(work, training=True, compile=False)[measure.OURS],
        f"growth: {name}",
        stretch=stretch,
        work=work.flops,
        tensors=2 * (sum(x.nbytes for x in work.leaves) + work.ours().nbytes),
        memory_key=memory_key(name, "training", measure.OURS, stretch),
    )
