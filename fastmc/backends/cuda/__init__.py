"""The CUDA C++ extension, `_fastmc_cuda`."""

import functools
from types import ModuleType

import torch

from fastmc.backends import native


@functools.cache
def module() -> ModuleType:
    """The extension. Raises ImportError if it is missing or stale."""
    return native.load("_fastmc_cuda")


def describe() -> str:
    try:
        module()
    except ImportError as error:
        return f"unavailable: {error}"
    return "built"


def refusal(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"it takes CUDA tensors, and these are on {device.type}"
    try:
        module()
    except ImportError as error:
        return str(error)
    return None
