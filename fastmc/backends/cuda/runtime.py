"""Everything that this backend asks of the extension's loader and of `torch.cuda`. Tests replace these."""

import functools
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any

import torch

from fastmc import private
from fastmc.backends import native

DEVICE_TYPE = "cuda"
_UNCHANGED = nullcontext()


@functools.cache
def module() -> ModuleType:
    """The extension. Raises ImportError if it is missing or stale."""
    return native.load("_fastmc_cuda")


@functools.cache
def device_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def index_of(device: torch.device) -> int:
    index: int | None = device.index
    return torch.cuda.current_device() if index is None else index


def guard(index: int) -> AbstractContextManager[Any]:
    """Makes a device the current one."""
    return _UNCHANGED if device_count() == 1 or index == torch.cuda.current_device() else torch.cuda.device(index)


def stream(index: int) -> int:
    """The handle of a device's current stream."""
    return private.current_stream(index)


@functools.cache
def probe(index: int) -> Any:
    """The extension's description of a device. Raises RuntimeError if its kernels cannot run there."""
    with guard(index):
        return module().probe(index)
