"""The one place where a call's backend is chosen. `docs/architecture.md` describes what a backend provides."""

import functools
import importlib
import os
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor

from fastmc import private
from fastmc.backends import cpu, cuda, signature, triton

_FLOW_OPS = ("trilinear_similarity", "bi_attention", "gated_gru")
# The backends with kernels of our own, and the ops that each has.
OPS: dict[str, tuple[str, ...]] = {
    "cpu": (*_FLOW_OPS, "dropout", "episodic_memory", "masked_attention", "recurrent", "varlen_attn"),
    "triton": (*_FLOW_OPS, "episodic_memory", "recurrent"),
    "cuda": ("masked_attention", "varlen_attn"),
}
READ_PACKED_ROWS = ("cpu",)  # the others get a padded copy of a PackedSequence
TAKE_WHOLE_STACKS = ("cpu",)  # these also have a launcher for all the layers of a GRU or LSTM
PLAIN = ("reference", "torch")  # the backends that are written in PyTorch, and serve every call
NAMES = (*PLAIN, *OPS)
FUSED_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_FOR_DEVICE = {"cpu": ("cpu",), "cuda": ("triton", "cuda")}
_EXPLAIN = os.environ.get("FASTMC_EXPLAIN", "0") not in ("", "0")


class Backend(Protocol):
    """The package `fastmc.backends.<name>`. It imports no kernel, and the compiler may trace its answers."""

    def describe(self) -> str:
        """One line for `fastmc info`."""

    def refusal(self, device: torch.device) -> str | None:
        """Why no tensor on `device` can run here, or None."""

    def limit(self, call: Any) -> str | None:
        """Why the kernels cannot serve this call, for its sizes or options, or None."""

    def handover(self, call: Any) -> str | None:
        """Why stock torch is the faster choice for a call that the kernels could serve, or None."""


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


_BACKENDS = cast(dict[str, Backend], {"cpu": cpu, "triton": triton, "cuda": cuda})


def backend(name: str) -> Backend:
    return _BACKENDS[name]


@functools.cache
def launcher(name: str, op: str) -> Launcher:
    module = cast(Launcher, importlib.import_module(f"{__name__}.{name}.{op}"))
    if name == "triton":
        from fastmc.backends.triton.replay import ReplayingLauncher

        return ReplayingLauncher(module)
    return module


class _Request(threading.local):
    def __init__(self) -> None:
        self.name = _FROM_ENVIRONMENT


_FROM_ENVIRONMENT = os.environ.get("FASTMC_BACKEND", "")
request = _Request()  # its `name` is the backend that this thread has forced, or an empty string
_warned: set[str] = set()


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's ops on "reference", "torch", "cpu", "triton" or "cuda".

    Ops that the backend does not implement stay automatic. A call that it implements but cannot
    serve raises. A backward pass always uses the backend of its forward pass.
    """
    if name not in NAMES:
        raise ValueError(f"use_backend: name is {name!r}, but must be one of {NAMES}")
    previous, request.name = request.name, name
    try:
        yield
    finally:
        request.name = previous


class Choice(NamedTuple):
    backend: str
    reason: str


def choose(op: str, call: Any, *, explain: bool = True) -> Choice:
    """Where a call goes: to our kernel if one serves it and is not the slower choice, and otherwise to "torch".

    This reads no tensor's values, so it is repeatable and never waits for a GPU.
    """
    choice = _choose(op, call)
    if _EXPLAIN and explain and not torch.compiler.is_compiling():
        first = call[0]
        where = f"{op} {tuple(first.shape)} {str(first.dtype).removeprefix('torch.')} on {first.device}"
        print(f"fastmc: {where} runs on {choice.backend!r}: {choice.reason}", file=sys.stderr)
    return choice


def _choose(op: str, call: Any) -> Choice:
    device, requested = call[0].device, request.name
    if requested and requested not in NAMES:
        raise ValueError(f"FASTMC_BACKEND is {requested!r}, but must be one of {NAMES}")
    if getattr(call, "proj_size", 0):
        return Choice("torch", "only torch has an LSTM with projections")
    if requested in PLAIN:
        return Choice(requested, "it was requested")
    if op in OPS.get(requested, ()):
        if reason := _obstacle(requested, call):
            raise ValueError(f"{op}: the {requested!r} backend was requested, but {reason}")
        return Choice(requested, "it was requested")
    if device.type == "meta":
        return Choice("reference", "meta tensors have no values to compute")
    if call[0].dtype not in FUSED_DTYPES:
        return Choice("torch", f"no kernel takes {call[0].dtype}")

    if op == "dropout" and device.type != "cpu":
        return Choice("torch", "torch's own dropout is slow only on a CPU")

    reason = f"it has no kernels for {device.type} tensors"
    for name in _FOR_DEVICE.get(device.type, ()):
        if op not in OPS[name]:
            continue
        if obstacle := _obstacle(name, call):
            reason = obstacle
        elif not (handover := _BACKENDS[name].handover(call)):
            return Choice(name, "its kernels serve the call")
        elif getattr(call, "dropout_p", 0) > 0:
            return Choice(name, "only our kernels draw one dropout mask for a seed on every device")
        elif _is_deterministic():
            return Choice(name, "deterministic algorithms are on, and our kernels give repeatable bits")
        else:
            return Choice("torch", handover)
    _warn_once(op, reason)
    return Choice("torch", reason)


def _obstacle(name: str, call: Any) -> str | None:
    if call[0].dtype not in FUSED_DTYPES:
        return f"no kernel takes {call[0].dtype}"
    return _BACKENDS[name].limit(call) or _refusal(name, call[0].device)


@private.constant_while_compiling
def _refusal(name: str, device: torch.device) -> str | None:
    return refusal(name, device)


@functools.cache
def refusal(name: str, device: torch.device) -> str | None:
    """Why backend `name` cannot run on `device`, or None. The backend is asked once."""
    return _BACKENDS[name].refusal(device)


@private.constant_while_compiling
def _is_deterministic() -> bool:
    return torch.are_deterministic_algorithms_enabled()  # Dynamo recompiles when this changes


@private.constant_while_compiling
def _warn_once(op: str, reason: str) -> bool:
    if reason not in _warned:
        _warned.add(reason)
        warnings.warn(f"fastmc runs {op} on plain PyTorch: {reason}", RuntimeWarning, stacklevel=7)
    return True


def forget_choices() -> None:
    """Plan and warn afresh, after a test has changed what a backend accepts."""
    signature.clear_caches()
    refusal.cache_clear()
    _warned.clear()
