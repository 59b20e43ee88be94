"""Both GPU backends on a real GPU."""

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
    for backend in BACKENDS:
        if reason := obstacle(backend):
            raise pytest.UsageError(f"--target gpu cannot run the {backend!r} backend: {reason}")
    return [Target(backend, backend, device="cuda") for backend in BACKENDS]
