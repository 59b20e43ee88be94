from contextlib import ExitStack
from functools import partial

import pytest

from tests.emulator import build, device
from tests.targets import Target


@pytest.fixture
def toolkit():
    if reason := build.obstacle():
        pytest.skip(reason)


@pytest.fixture
def emulate(toolkit):
    """A function that forces the CUDA backend onto an emulator with the given settings, and returns its Target."""
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(
            Target("emulator", "cuda", prepare=partial(device.emulated, **settings)).active()
        )


@pytest.fixture
def emulator(toolkit):
    return device.load()
