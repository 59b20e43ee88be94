"""The C++ kernels, once for each instruction set that this machine runs."""

from contextlib import contextmanager
from functools import partial

from fastmc.backends import cpu
from tests.targets import Target


@contextmanager
def instruction_set(name):
    module = cpu.module()
    previous = module.instruction_set()
    module.use_instruction_set(name)
    module.poison_scratch(True)
    try:
        assert module.instruction_set() == name
        yield
    finally:
        module.poison_scratch(False)
        module.use_instruction_set(previous)


def targets():
    return [Target(name, "cpu", prepare=partial(instruction_set, name)) for name in cpu.module().instruction_sets()]
