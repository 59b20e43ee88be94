"""Runs every test that takes the `target` fixture once for each target that `pytest --target NAME` selects.

A target is a backend together with a way to run it, such as one CPU instruction set. See tests/targets.
"""

import gc
import importlib
import os
from pathlib import Path

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--target", default="cpu", help="what the op tests run on: a module in tests/targets")


def pytest_configure(config):
    config.addinivalue_line("markers", "op(name): the op that a test with the `target` fixture exercises")
    config.addinivalue_line("markers", "hardware: skips the Triton interpreter and the CUDA emulator")
    config.addinivalue_line("markers", "once: runs only on the first target of each backend")
    config.addinivalue_line("markers", "only(backend): runs only on the targets of that backend")
    config.targets = importlib.import_module(f"tests.targets.{config.getoption('target')}").targets()


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        metafunc.parametrize("target", metafunc.config.targets, ids=lambda target: target.name, indirect=True)


def op_of(item):
    """The op that a test exercises, which its `op` parameter or else its `op` marker names."""
    return item.callspec.params.get("op") or item.get_closest_marker("op").args[0]


def pytest_collection_modifyitems(config, items):
    def applies(item):
        if "target" not in item.fixturenames:
            return True
        target = item.callspec.params["target"]
        first = next(x for x in config.targets if x.backend == target.backend)
        if item.get_closest_marker("once") and target is not first:
            return False
        dtype = item.callspec.params.get("dtype", target.dtype if item.originalname == "test_drawn_calls" else None)
        if target.dtype not in (None, dtype):
            return False
        if (only := item.get_closest_marker("only")) and only.args[0] != target.backend:
            return False
        return target.implements(op_of(item)) and not (target.simulated and item.get_closest_marker("hardware"))

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)


def pytest_collection_finish():
    # Importing torch and transformers creates millions of objects. Freezing them hides them from the garbage collector,
    # which would otherwise visit them all in every full collection.
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def target(request):
    """The active target. The test fails unless the target's backend really launched the test's op."""
    with request.param.active() as active:
        yield active
    assert active.launches[op_of(request.node), "forward"], f"{active.name} never ran"


@pytest.fixture
def data():
    """The folder of public data sets, which is not part of the project."""
    if not (folder := os.environ.get("FASTMC_DATA")) or not Path(folder).is_dir():
        pytest.skip("FASTMC_DATA names no folder of data sets")
    return Path(folder)
