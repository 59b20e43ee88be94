"""The C++ kernels, once for each instruction set that this machine runs, and once for each matrix unit."""

from contextlib import contextmanager
from functools import partial

import torch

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


@contextmanager
def matrix_unit(name):
    """Take every bfloat16 product on that unit, whatever its size."""
    with instruction_set(cpu.module().instruction_set()):
        cpu.module().force_matrix_unit(name)
        assert cpu.module().matrix_unit() == name
        yield


def matrix_units():
    """The processor's own unit, if it has one, and the imitation of AMX."""
    return sorted({cpu.module().matrix_unit(), "amx_in_software"} - {"none"})


def targets():
    sets = [Target(name, "cpu", prepare=partial(instruction_set, name)) for name in cpu.module().instruction_sets()]
    return sets + [
        Target(name, "cpu", prepare=partial(matrix_unit, name), dtype=torch.bfloat16) for name in matrix_units()
    ]
