import gc
import importlib
from pathlib import Path

import pytest
import torch

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def pytest_addoption(parser):
    parser.addoption("--target", default="cpu", help="what the op tests run on: a module in tests/targets")


def pytest_configure(config):
    config.addinivalue_line("markers", "op(name): the op that a test with the `target` fixture exercises")
    config.addinivalue_line("markers", "hardware: needs a real processor or card, not a simulation of one")
    config.addinivalue_line("markers", "once: runs on each backend's first target alone")
    config.addinivalue_line("markers", "only(backend): tests what that backend alone does")
    config.targets = importlib.import_module(f"tests.targets.{config.getoption('target')}").targets()


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        metafunc.parametrize("target", metafunc.config.targets, ids=lambda target: target.name, indirect=True)


def op_of(item):
    """From the test's `op` parameter, or else its marker."""
    return item.callspec.params.get("op") or item.get_closest_marker("op").args[0]


def pytest_collection_modifyitems(config, items):
    def applies(item):
        if "target" not in item.fixturenames:
            return True
        target = item.callspec.params["target"]
        first = next(x for x in config.targets if x.backend == target.backend)
        if item.get_closest_marker("once") and target is not first:
            return False
        if (only := item.get_closest_marker("only")) and only.args[0] != target.backend:
            return False
        return target.implements(op_of(item)) and not (target.simulated and item.get_closest_marker("hardware"))

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)


def pytest_collection_finish():
    # Torch and transformers leave millions of objects behind, which every full collection would visit again.
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def target(request):
    """The backend under test. The test fails unless that backend ran its op."""
    with request.param.active() as active:
        yield active
    assert active.launches[op_of(request.node), "forward"], f"{active.name} never ran"


@pytest.fixture
def data():
    """The folder of public data sets, which is not part of the project."""
    if not DATA.is_dir():
        pytest.skip(f"no data sets in {DATA}")
    return DATA
