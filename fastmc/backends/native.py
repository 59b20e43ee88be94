"""The way into the two C++ modules, which know nothing of torch."""

import importlib
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import torch

INTERFACE_VERSION = 1  # kInterfaceVersion in csrc/common/binding.h

# DType in csrc/common/view.h
_DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.bool: 3, torch.int64: 4}
_OPTIONS = frozenset({type(None), bool, int, float, str})  # quicker to recognise than tensors


def load(name: str) -> ModuleType:
    """Import a native module. An ImportError says what is wrong and what to do."""
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError:
        raise ImportError(f"{name} is not built; reinstall fastmc with its compiler on PATH") from None
    found = getattr(module, "INTERFACE_VERSION", None)
    if found != INTERFACE_VERSION:
        raise ImportError(
            f"{module.__file__} is a stale build (interface {found}, expected {INTERFACE_VERSION}); reinstall fastmc"
        )
    return module


def fields(values: Iterable[Any]) -> list[object]:
    """`values` with each tensor as a view: (address, dtype, sizes, strides).

    The caller keeps the tensors alive during the call. `Reader` in csrc/common/binding.h checks the views.
    """
    return [(x.data_ptr(), _DTYPES[x.dtype], x.shape, x.stride()) if type(x) not in _OPTIONS else x for x in values]
