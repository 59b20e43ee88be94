"""Ways to run a backend under test. `pytest --target NAME` loads the module `NAME` in this package.

Such a module does any process-wide set-up on import, and has `targets()`, which returns Targets.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from unittest import mock

import torch

import fastmc
from fastmc import backends
from fastmc.runtime import choosing


@dataclass
class Target:
    name: str
    backend: str
    device: str = "cpu"
    prepare: Callable = nullcontext  # a context manager around each test
    dtype: torch.dtype | None = (
        None  # If set, it runs only the tests that have this `dtype` parameter, or that draw one.
    )
    launches: Counter = field(default_factory=Counter)  # (op, "forward" or "backward") -> calls in this test

    @property
    def simulated(self):
        """Whether GPU code is running on the CPU, thousands of times slower."""
        return self.backend != "cpu" and self.device == "cpu"

    def implements(self, op):
        return op in backends.KERNELS[self.backend].OPS

    @contextmanager
    def active(self):
        """Force the backend, count its launches, and fill every fresh tensor with NaN."""
        self.launches.clear()
        choosing.forget_choices()
        with ExitStack() as stack:
            stack.enter_context(self.prepare())
            stack.enter_context(fastmc.use_backend(self.backend))
            stack.enter_context(poisoned_allocations())
            for op in backends.KERNELS[self.backend].OPS:
                launcher = backends.launcher(self.backend, op)
                for direction in filter(partial(getattr, launcher), ("forward", "backward")):
                    counted = self._counted(op, direction, getattr(launcher, direction))
                    stack.enter_context(mock.patch.object(launcher, direction, counted))
            yield self

    def _counted(self, op, direction, function):
        op = "masked_attention" if op == "self_attention" else op  # A module chooses between the two by size.

        def counted(call, *args):
            self.launches[op, direction] += getattr(call, "layers", 1)
            return function(call, *args)

        return counted


@contextmanager
def poisoned_allocations():
    # In deterministic mode, torch.empty fills floats with NaN and integers with their maximum.
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
