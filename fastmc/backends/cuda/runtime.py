"""This backend's only access to the extension and to `torch.cuda`, so that tests can substitute the emulator."""

import functools
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any

import torch

from fastmc import private
from fastmc.backends import native

DEVICE_TYPE = "cuda"
_NO_SWITCH = nullcontext()


@functools.cache
def module() -> ModuleType:
    """Load the extension. Raises ImportError if it is missing or stale."""
    return native.load("_fastmc_cuda")


@functools.cache
def device_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def index_of(device: torch.device) -> int:
    index: int | None = device.index
    return torch.cuda.current_device() if index is None else index


def guard(index: int) -> AbstractContextManager[Any]:
    """Return a context in which the device is the current one. It does nothing if that is already so."""
    return _NO_SWITCH if device_count() == 1 or index == torch.cuda.current_device() else torch.cuda.device(index)


def stream(index: int) -> int:
    """Return the raw handle of a device's current stream."""
    return private.current_stream(index)


@functools.cache
def probe(index: int) -> Any:
    """Return the extension's `Device` record. Raises RuntimeError if the kernels cannot run on that device."""
    with guard(index):
        return module().probe(index)
