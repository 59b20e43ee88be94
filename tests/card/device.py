"""Joins the parts of the simulated card, and reports what ran on it."""

import ctypes
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from fastmc.backends.cuda import runtime
from tests.card import build, torch_kernels
from tests.emulator import device as emulated

SHARED_KB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 120: 99}
ORDERS = ("forward", "reverse", "random")
library = None  # until `install` has run


class Launch(NamedTuple):
    """A Triton launch. From `cycles` on, the fields describe its slowest program, and count once for each warp."""

    kernel: str
    programs: int
    warps: int
    cycles: int  # an estimate; see source/cost.h
    bank_cycles: int  # of shared memory and the L1 cache; counted only while profiling
    arithmetic: int
    special: int
    shuffles: int
    shared: int
    loads: int
    stores: int
    tensor: int
    barriers: int
    moves: int


@dataclass
class Log:
    triton: list = field(default_factory=list)  # a `Launch` for each
    cuda: list = field(default_factory=list)  # the roles of our CUDA kernels, such as "forward"
    torch: list = field(default_factory=list)  # the names of torch's kernels
    faults: list = field(default_factory=list)  # races and bad accesses in Triton's kernels
    calls: list = field(default_factory=list)  # while profiling: each function that is not inlined, and its cycles


def variable(name, kind=ctypes.c_int):
    """One of the library's settings."""
    return kind.in_dll(library, name)


def install(architecture):
    global library
    from triton.backends.nvidia.compiler import CUDABackend

    library = ctypes.CDLL(str(build.FOLDER / "libcuda.so.1"))
    library.take_log.restype, library.allocated_bytes.restype = ctypes.c_char_p, ctypes.c_uint64
    variable("architecture").value, variable("shared_limit").value = architecture, SHARED_KB[architecture] * 1024
    CUDABackend.make_cubin = lambda backend, ptx, *_: ptx.encode()  # The simulator runs PTX, so ptxas is left out.
    runtime.module = lambda: emulated.load().module
    _reset_emulator(reverse=False)
    torch_kernels.install()
    torch.cuda.init()


def _reset_emulator(reverse):
    sizes = {name: variable(name).value for name in ("architecture", "shared_limit")}
    emulated.load().reset(reverse=reverse, **sizes)


@contextmanager
def watching(order="forward", profiling=False):
    """Run warps and programs in `order`. Yields a `Log`, which is filled on leaving."""
    variable("order").value, variable("profiling").value = ORDERS.index(order), profiling
    _reset_emulator(reverse=order == "reverse")
    library.take_log()
    torch_kernels.launched.clear()
    log = Log()
    try:
        yield log
    finally:
        log.torch += torch_kernels.launched
        log.cuda += [role for _, role in emulated.load().kernels_run()]
        for line in library.take_log().decode().splitlines():
            kind, rest = line.split(" ", 1)
            name, *numbers = rest.split()
            if kind == "fault":
                log.faults.append(rest)
            elif kind == "call":
                log.calls.append((name, int(numbers[0])))
            else:
                log.triton.append(Launch(name, *map(int, numbers)))
