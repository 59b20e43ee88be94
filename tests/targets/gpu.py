"""The GPU backends on a real GPU."""

import os

import pytest
import torch

from fastmc import backends
from tests.targets import Target

BACKENDS = ("triton", "cuda")


def obstacle(backend):
    """Why `backend` cannot be tested on a GPU, or None."""
    if not torch.cuda.is_available():
        return "torch sees no GPU"
    if os.environ.get("TRITON_INTERPRET", "0") != "0":
        return "TRITON_INTERPRET is set"
    return backends.KERNELS[backend].why_unusable(torch.device("cuda", torch.cuda.current_device()))


def targets():
    """The backends that this GPU can run. Triton needs a newer one than the CUDA kernels do."""
    too_old = torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0)
    names = ["cuda"] if too_old else BACKENDS
    for backend in names:
        if reason := obstacle(backend):
            raise pytest.UsageError(f"--target gpu cannot run the {backend!r} backend: {reason}")
    return [Target(backend, backend, device="cuda") for backend in names]
