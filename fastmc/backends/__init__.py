"""The backends. Those in `KERNELS` have kernels of our own, and `stock` is the "torch" backend."""

import functools
from typing import cast

import torch

from fastmc.backends import cpu, cuda, triton
from fastmc.backends.interface import Backend, Launcher

KERNELS = cast(dict[str, Backend], {"cpu": cpu, "triton": triton, "cuda": cuda})
FUSED_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@functools.cache
def launcher(name: str, op: str) -> Launcher:
    return KERNELS[name].launcher(op)
