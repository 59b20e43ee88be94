import warnings
from collections import Counter
from contextlib import contextmanager

import pytest

from fastmc import backends
from fastmc.runtime import choosing, timing
from tests.card import device, torch_kernels


@pytest.fixture(autouse=True)
def new_user(monkeypatch, tmp_path):
    """Each test starts with no verdict, in memory or on disk."""
    if device.library is None:
        pytest.fail("these tests need the simulated card: python -m tests.card -m pytest tests/card/inside")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    choosing.forget_choices()


class Clock:
    """A clock for the trials, since a simulator's own speed means nothing.

    Each of torch's kernels takes a millisecond, and each pass of ours takes `our_cost` of those.
    """

    def __init__(self):
        self.our_cost, self.passes = 0.5, Counter()  # by op and direction

    def __call__(self, devices):
        return 1e-3 * (len(torch_kernels.launched) + self.our_cost * self.passes.total())

    def counted(self, key, function):
        def run(*args):
            self.passes[key] += 1
            function(*args)

        return run


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(timing, "clock", clock := Clock())
    for name, backend in backends.ON_GPU.items():
        for op in backend.OPS:
            launcher = backends.launcher(name, op)
            for direction in ("forward", "backward"):
                monkeypatch.setattr(launcher, direction, clock.counted((op, direction), getattr(launcher, direction)))
    return clock


@contextmanager
def our_warnings():
    """Yields a list, which gets the messages of fastmc's warnings on leaving."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(x.message) for x in caught if "fastmc" in str(x.message)]
