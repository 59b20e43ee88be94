"""The backends. Those in `KERNELS` have kernels of our own, and `stock` is the "torch" backend."""

import functools
from typing import cast

import torch

from fastmc.backends import cpu, cuda, triton
from fastmc.backends.interface import Backend, GpuBackend, Launcher

KERNELS = cast(dict[str, Backend], {"cpu": cpu, "triton": triton, "cuda": cuda})
ON_GPU = cast(dict[str, GpuBackend], {"triton": triton, "cuda": cuda})
AUTOMATIC = "auto"  # In a graph, this stands for a choice between `gpu_backend` and "torch" that is made when it runs.
FUSED_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@functools.cache
def launcher(name: str, op: str) -> Launcher:
    return KERNELS[name].launcher(op)


def gpu_backend(op: str) -> str:
    """The name of the one backend that has GPU kernels for `op`."""
    return "cuda" if op in cuda.OPS else "triton"
