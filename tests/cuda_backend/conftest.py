from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import pytest

from fastmc import backends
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


@contextmanager
def cuda_chosen_for_cpu_tensors():
    with mock.patch.object(backends.cuda, "DEVICE_TYPE", "cpu"), mock.patch.object(backends.cpu, "DEVICE_TYPE", ""):
        yield
