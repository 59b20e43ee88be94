"""The CUDA kernels and their launch logic on the CPU emulator, once for each order of the warps."""

from functools import partial

import pytest

from tests.emulator import build
from tests.emulator.device import emulated
from tests.targets import Target


def targets():
    if reason := build.obstacle():
        raise pytest.UsageError(reason)
    return [
        Target("ascending", "cuda", prepare=partial(emulated, reverse=False)),
        Target("descending", "cuda", prepare=partial(emulated, reverse=True)),
    ]
