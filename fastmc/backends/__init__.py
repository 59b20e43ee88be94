"""The choice of backend. `docs/architecture.md` describes what a backend provides."""

import functools
import importlib
import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, cast

import torch
from torch import Tensor

_FLOW_OPS = ("trilinear_similarity", "bi_attention", "gated_gru")
OPS: dict[str, tuple[str, ...]] = {
    "cpu": (*_FLOW_OPS, "episodic_memory", "masked_attention", "recurrent"),
    "triton": (*_FLOW_OPS, "gate_scores"),
    "cuda": ("masked_attention",),
}
NAMES = ("reference", *OPS)
FUSED_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_FOR_DEVICE = {"cpu": ("cpu",), "cuda": ("triton", "cuda")}
_GPU_MAX_WIDTH = {"bi_attention": 1024, "gated_gru": 1024, "gate_scores": 1024, "masked_attention": 256}


class Backend(Protocol):
    """The package `fastmc.backends.<name>`. Importing it never fails."""

    def describe(self) -> str:
        """One line for `fastmc info`."""

    def refusal(self, device: torch.device) -> str | None:
        """Why tensors on `device` cannot run here, or None if they can."""


class Launcher(Protocol):
    """The module `fastmc.backends.<name>.<op>`. A call is the op's tuple in `calls`.

    Outputs and gradients arrive allocated, dense and with a last stride of 1, and must be written in full.
    """

    NEEDS_OUTPUTS: bool  # whether backward gets the outputs too, after the saved tensors

    def allocate_saved(self, call: Any) -> list[Tensor]:
        """Empty tensors for forward to hand to backward. Reads shapes alone, which may be symbolic."""

    def forward(self, call: Any, outputs: Sequence[Tensor], saved: Sequence[Tensor]) -> None:
        """Fill `outputs`, and `saved`, which is empty when no backward will follow."""

    def backward(self, call: Any, saved: Sequence[Tensor], output_grads: Sequence[Tensor | None], grads: Any) -> None:
        """Fill `grads`: a call of the same type, holding None where no gradient is wanted.

        An output's gradient has any strides, or is None for zeros.
        """


def backend(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"{__name__}.{name}"))


@functools.cache
def launcher(name: str, op: str) -> Launcher:
    return cast(Launcher, importlib.import_module(f"{__name__}.{name}.{op}"))


class _Request(threading.local):
    def __init__(self) -> None:
        self.name = _FROM_ENVIRONMENT


_FROM_ENVIRONMENT = os.environ.get("FASTMC_BACKEND", "")
_request = _Request()
_warned: set[str] = set()


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's ops on "reference", "cpu", "triton" or "cuda".

    Ops that the backend does not implement stay automatic. A call that it implements but cannot
    serve raises. A backward pass always uses the backend of its forward pass.
    """
    if name not in NAMES:
        raise ValueError(f"use_backend: name is {name!r}, but must be one of {NAMES}")
    previous, _request.name = _request.name, name
    try:
        yield
    finally:
        _request.name = previous


def requested() -> str:
    """The backend that this thread has forced, or an empty string."""
    return _request.name


def choose(op: str, device: torch.device, dtype: torch.dtype, width: int) -> str:
    """The name of the backend for a call."""
    # The branch turns a symbolic width into a guard and a constant.
    if op in _GPU_MAX_WIDTH and width > _GPU_MAX_WIDTH[op]:
        return _choose_once(op, _request.name, device, dtype, True)
    return _choose_once(op, _request.name, device, dtype, False)


def _choose_once(op: str, requested: str, device: torch.device, dtype: torch.dtype, wide: bool) -> str:
    return _resolve(op, requested, device, dtype, wide)


# The mark of `torch.compiler.assume_constant_result`, which would cost every user a second to import
# Dynamo. The compiler calls a marked function instead of tracing it, so imports and warnings work.
_choose_once._dynamo_marked_constant = True  # type: ignore[attr-defined]


@functools.cache
def _resolve(op: str, requested: str, device: torch.device, dtype: torch.dtype, wide: bool) -> str:
    if requested and requested not in NAMES:
        raise ValueError(f"FASTMC_BACKEND is {requested!r}, but must be one of {NAMES}")
    if requested == "reference":
        return requested
    if op in OPS.get(requested, ()):
        if reason := _obstacle(requested, op, device, dtype, wide):
            raise ValueError(f"{op}: the {requested!r} backend was requested, but {reason}")
        return requested
    if dtype not in FUSED_DTYPES or device.type == "meta":
        return "reference"
    reason = f"it has no kernels for {device.type} tensors"
    for name in _FOR_DEVICE.get(device.type, ()):
        if op in OPS[name] and not (reason := _obstacle(name, op, device, dtype, wide)):
            return name
    if reason and reason not in _warned:
        _warned.add(reason)
        warnings.warn(f"fastmc runs {op} on plain PyTorch: {reason}", RuntimeWarning, stacklevel=6)
    return "reference"


def _obstacle(name: str, op: str, device: torch.device, dtype: torch.dtype, wide: bool) -> str | None:
    if dtype not in FUSED_DTYPES:
        return f"{dtype} runs on the reference alone"
    if wide and name != "cpu":
        return f"the GPU kernels of {op} take widths up to {_GPU_MAX_WIDTH[op]}"
    return backend(name).refusal(device)


def forget_choices() -> None:
    """Decide and warn afresh, after a test has changed what a backend accepts."""
    _resolve.cache_clear()
    _warned.clear()


# Loaded at once, because the module can only notice a fork that comes after it.
backend("cpu")
