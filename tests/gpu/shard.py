"""`pytest -p tests.gpu.shard --shard 2/8` runs an eighth of the tests, where pytest-xdist is not installed."""

import pytest


def pytest_addoption(parser):
    parser.addoption("--shard", default="1/1", metavar="INDEX/COUNT", help="run every COUNTth test, from 1")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    index, count = map(int, config.getoption("shard").split("/"))
    items[:] = items[index - 1 :: count]
