"""The vectorised C++ kernels in `csrc/cpu`."""

import ctypes
import os
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fastmc.backends import native
from fastmc.backends.native import fields


def _load() -> ModuleType:
    loaded = native.load("_fastmc_cpu")
    library = ctypes.CDLL(torch._C.__file__)
    functions = library.torch_parallel_for, library.torch_get_num_threads
    loaded.borrow_threads(*(ctypes.cast(function, ctypes.c_void_p).value for function in functions))
    if name := os.environ.get("FASTMC_CPU_ISA"):
        try:
            loaded.use_instruction_set(name)
        except ValueError as error:
            raise ValueError(f"FASTMC_CPU_ISA: {error}") from None
    return loaded


try:
    _module, _problem = _load(), None
except ImportError as error:
    _problem = str(error)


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


def nothing_saved(call: Any) -> list[Tensor]:
    """For a backward pass that recomputes what it needs."""
    return []


def passes(op: str) -> tuple[Callable[..., None], Callable[..., None]]:
    """A launcher's `forward` and `backward`, which hand their tensors to the kernels of `op`."""
    run_forward, run_backward = getattr(module(), f"{op}_forward"), getattr(module(), f"{op}_backward")

    def forward(call: Any, outputs: Sequence[Tensor], saved: Sequence[Tensor]) -> None:
        run_forward(fields(call), fields(outputs), fields(saved) if saved else [])

    def backward(call: Any, saved: Sequence[Tensor], output_grads: Sequence[Tensor | None], grads: Any) -> None:
        run_backward(fields(call), fields(saved), fields(output_grads), fields(grads))

    return forward, backward
