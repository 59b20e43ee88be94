"""The vectorised C++ kernels in `csrc/cpu`."""

import ctypes
import os
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fastmc import private
from fastmc.backends import native


def _load() -> ModuleType:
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


# The module is loaded at once, because it can only notice a fork that comes after it.
try:
    _module, _problem = _load(), None
except native.StaleBuildError:
    raise
except ImportError as error:
    _problem = str(error)


def is_built() -> bool:
    return _problem is None


def module() -> ModuleType:
    if _problem:
        raise ImportError(_problem)
    return _module


def describe() -> str:
    if _problem:
        return f"unavailable: {_problem}"
    return (
        f"{_module.instruction_set()} (of {', '.join(_module.instruction_sets())}), {torch.get_num_threads()} threads"
    )


def refusal(device: torch.device) -> str | None:
    return _problem or (None if device.type == "cpu" else f"it takes CPU tensors, and these are on {device}")


def limit(call: Any) -> str | None:
    """The kernels take every size and option."""
    return None


def handover(call: Any) -> str | None:
    """No measurement has shown a call that tuning cannot win."""
    return None


def nothing_saved(call: Any) -> list[Tensor]:
    """For a backward pass that recomputes what it needs."""
    return []


def passes(op: str) -> tuple[Any, Any]:
    """A launcher's `forward` and `backward`. They are the native module's own functions, which read the tensors."""
    return getattr(module(), f"{op}_forward"), getattr(module(), f"{op}_backward")
