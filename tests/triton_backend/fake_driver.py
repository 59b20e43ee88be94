"""A fake CUDA driver, with which the real launch path compiles each kernel but runs nothing."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import fastmc
from fastmc import backends
from fastmc.backends.triton import launch
from fastmc.runtime import choosing

SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024}


def flattened(values, kinds=None):
    for value, kind in zip(values, values if kinds is None else kinds, strict=True):
        yield from flattened(value, kind) if isinstance(kind, tuple) else [value]


class Driver:
    def __init__(self, arch):
        self.arch = arch
        self.utils = SimpleNamespace(
            get_device_properties=lambda arch: {"max_shared_mem": SHARED_MEMORY[arch]},
            load_binary=lambda *_: (object(), 0, 0, 0, 1024),
            unload_module=lambda _: None,
        )

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self):
        return self.arch  # Triton keeps a cache for each device

    def get_current_stream(self, device):
        return 0

    def launcher_cls(self, source, metadata):
        def check(*args):
            """Match the arguments to the signature as the real launcher does, tuples and all."""
            kinds = list(source.signature.values())
            for kind, value in zip(flattened(kinds), flattened(args[9:], kinds), strict=True):
                assert kind == "constexpr" or isinstance(value, torch.Tensor if kind[0] == "*" else (int, float))

        return check


@dataclass
class Launch:
    compiled: object
    programs: int
    meta: tuple

    @property
    def name(self):
        return self.compiled.name

    @property
    def ptx(self):
        return self.compiled.asm["ptx"]

    @cached_property
    def resources(self):
        """A thread's registers and stack bytes, and a program's shared memory. Register spills go to the stack."""
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.compiled.asm["cubin"])
            file.flush()
            report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", report).groups()
        return SimpleNamespace(registers=int(registers), stack=int(stack), shared=self.compiled.metadata.shared)


@contextmanager
def fake_gpu(arch, tf32=False):
    """Send ops on CPU tensors to the Triton compiler for `arch`. Yields the list of launches."""
    launches, run = [], JITFunction.run

    def recorded(kernel, *args, grid, **options):
        launches.append(Launch(run(kernel, *args, grid=grid, **options), grid[0], args[-1]))

    previous, torch.backends.cuda.matmul.fp32_precision = (
        torch.backends.cuda.matmul.fp32_precision,
        "tf32" if tf32 else "ieee",
    )
    choosing.forget_choices()
    try:
        with (
            mock.patch.object(triton.runtime.driver, "_active", Driver(arch)),
            mock.patch.object(JITFunction, "run", recorded),
            mock.patch.object(launch, "shared_memory", return_value=SHARED_MEMORY[arch]),
            mock.patch.object(backends.KERNELS["triton"], "why_unusable", return_value=None),
            fastmc.use_backend("triton"),
        ):
            yield launches
    finally:
        torch.backends.cuda.matmul.fp32_precision = previous
        choosing.forget_choices()
