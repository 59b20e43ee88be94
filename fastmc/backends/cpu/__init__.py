"""The CPU backend, which runs the vectorised C++ kernels in `csrc/cpu`.

This file loads the native module and implements the `Backend` protocol. Each op has a launcher module beside it.
"""

import ctypes
import os
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fastmc import private
from fastmc.backends import native


def _load() -> ModuleType:
    """Import the native module, connect it to torch's thread pool, and apply FASTMC_CPU_ISA."""
    loaded = native.load("_fastmc_cpu")
    library = ctypes.CDLL(private.torch_library())
    functions = library.torch_parallel_for, library.torch_get_num_threads
    loaded.borrow_threads(*(ctypes.cast(function, ctypes.c_void_p).value for function in functions))
    if name := os.environ.get("FASTMC_CPU_ISA"):
        try:
            loaded.use_instruction_set(name)
        except ValueError as error:
            raise ValueError(f"FASTMC_CPU_ISA: {error}") from None
    return loaded


# The module is loaded at import, because its fork handler only sees the forks that come after it is registered.
try:
    _module, _load_error = _load(), None
except native.StaleBuildError:
    raise
except ImportError as error:
    _load_error = str(error)


def is_built() -> bool:
    return _load_error is None


def module() -> ModuleType:
    """Return the native module, or raise the ImportError that says why it is unavailable."""
    if _load_error:
        raise ImportError(_load_error)
    return _module


def describe() -> str:
    if _load_error:
        return f"unavailable: {_load_error}"
    return (
        f"{_module.instruction_set()} (of {', '.join(_module.instruction_sets())}), {torch.get_num_threads()} threads"
    )


def refusal(device: torch.device) -> str | None:
    return _load_error or (None if device.type == "cpu" else f"it takes CPU tensors, and these are on {device}")


def limit(call: Any) -> str | None:
    """The kernels take every size and option."""
    return None


def handover(call: Any) -> str | None:
    """No call is handed to stock torch, because none has been measured that tuning the kernels could not win."""
    return None


def nothing_saved(call: Any) -> list[Tensor]:
    """The `allocate_saved` of a launcher whose backward pass recomputes what it needs."""
    return []


def native_passes(op: str) -> tuple[Any, Any]:
    """Return the native `forward` and `backward` of `op`. A launcher exposes them unwrapped, to save a Python call."""
    return getattr(module(), f"{op}_forward"), getattr(module(), f"{op}_backward")
