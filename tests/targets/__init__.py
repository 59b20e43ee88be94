"""Ways to run a backend under test. `pytest --target NAME` loads the module `NAME` in this package.

Such a module does any process-wide set-up on import, and has `targets()`, which returns Targets.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from unittest import mock

import torch

import fastmc
from fastmc import backends


@dataclass
class Target:
    name: str
    backend: str
    device: str = "cpu"
    prepare: Callable = nullcontext  # a context manager around each test
    launches: Counter = field(default_factory=Counter)  # (op, "forward" or "backward") -> calls in this test

    @property
    def simulated(self):
        """Whether GPU code is running on the CPU, thousands of times slower."""
        return self.backend != "cpu" and self.device == "cpu"

    def implements(self, op):
        return op in backends.OPS[self.backend]

    @contextmanager
    def active(self):
        """Force the backend, count its launches, and fill every fresh tensor with NaN."""
        self.launches.clear()
        backends.forget_choices()
        with ExitStack() as stack:
            stack.enter_context(self.prepare())
            stack.enter_context(fastmc.use_backend(self.backend))
            stack.enter_context(poisoned_allocations())
            for op in backends.OPS[self.backend]:
                launcher = backends.launcher(self.backend, op)
                for direction in ("forward", "backward"):
                    counted = self._counted(op, direction, getattr(launcher, direction))
                    stack.enter_context(mock.patch.object(launcher, direction, counted))
            if self.backend in backends.TAKE_WHOLE_STACKS:
                launcher = backends.launcher(self.backend, "recurrent_stack")
                for direction in ("forward", "backward"):
                    counted = self._counted("recurrent", direction, getattr(launcher, direction))
                    stack.enter_context(mock.patch.object(launcher, direction, counted))
            if self.backend == "cpu":
                launcher = backends.launcher("cpu", "self_attention")
                counted = self._counted("masked_attention", "forward", launcher.forward)
                stack.enter_context(mock.patch.object(launcher, "forward", counted))
            yield self

    def _counted(self, op, direction, function):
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
