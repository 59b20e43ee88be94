"""Chooses the backend of each call, and defines what a backend must provide.

No op or module picks a backend by itself. `docs/architecture.md` describes the whole path of a call.
"""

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

_COMMON_OPS = ("trilinear_similarity", "bi_attention", "gated_gru")
# The backends with kernels of our own, and the ops that each has.
OPS: dict[str, tuple[str, ...]] = {
    "cpu": (*_COMMON_OPS, "dropout", "episodic_memory", "masked_attention", "recurrent", "varlen_attn"),
    "triton": (*_COMMON_OPS, "episodic_memory", "recurrent"),
    "cuda": ("masked_attention", "varlen_attn"),
}
READ_PACKED_ROWS = ("cpu",)  # these read a PackedSequence directly, and the others get a padded copy
TAKE_WHOLE_STACKS = ("cpu",)  # these also have a launcher for all the layers of a GRU or LSTM
_WRITTEN_IN_PYTORCH = ("reference", "torch")  # these have no kernels of ours, and can run every call
NAMES = (*_WRITTEN_IN_PYTORCH, *OPS)
FUSED_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_FOR_DEVICE = {"cpu": ("cpu",), "cuda": ("triton", "cuda")}  # the backends to try for each device type
_EXPLAIN = os.environ.get("FASTMC_EXPLAIN", "0") not in ("", "0")


class Backend(Protocol):
    """The interface of the package `fastmc.backends.<name>`.

    Importing the package must not import its kernels. `torch.compile` may trace these functions.
    """

    def describe(self) -> str:
        """Return one line about the backend's state, for `fastmc info`."""

    def refusal(self, device: torch.device) -> str | None:
        """Return the reason why this backend can run nothing on `device`, or None if it can."""

    def limit(self, call: Any) -> str | None:
        """Return the reason why the kernels cannot run a call with these sizes or options, or None if they can."""

    def handover(self, call: Any) -> str | None:
        """Return the reason why stock torch is faster for a call that the kernels can run, or None if it is not."""


class Launcher(Protocol):
    """The interface of the module `fastmc.backends.<name>.<op>`, which runs one op's kernels.

    `call` is the op's named tuple in `calls.py`. Outputs and gradients arrive allocated but uninitialised, dense and
    with a last stride of 1. The launcher must write every element of them.
    """

    NEEDS_OUTPUTS: bool  # whether backward's `saved` should end with forward's outputs

    def allocate_saved(self, call: Any) -> list[Tensor]:
        """Return empty tensors for what forward saves for backward. Read only shapes, which may be symbolic."""

    def forward(self, call: Any, outputs: Sequence[Tensor], saved: Sequence[Tensor]) -> None:
        """Fill `outputs` and `saved`. The latter is an empty sequence if no backward pass will follow."""

    def backward(self, call: Any, saved: Sequence[Tensor], output_grads: Sequence[Tensor | None], grads: Any) -> None:
        """Fill `grads`, which is a call of the same type with a gradient in each field, or None where none is wanted.

        Each of `output_grads` may have any strides, or may be None, which stands for zeros.
        """


_BACKENDS = cast(dict[str, Backend], {"cpu": cpu, "triton": triton, "cuda": cuda})


def backend(name: str) -> Backend:
    return _BACKENDS[name]


@functools.cache
def launcher(name: str, op: str) -> Launcher:
    """Import the launcher of `op` for the backend `name`."""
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
    """Force the backend of the ops that this thread calls inside a `with` block.

    An op that the backend does not implement still chooses automatically. A backward pass always uses the backend of
    its forward pass. Activation checkpointing runs forward again during backward, so put the `with` block inside the
    checkpointed function. To force a backend for the whole process, set the environment variable `FASTMC_BACKEND`
    before importing fastmc.

    Args:
        name: `"cpu"`, `"triton"` or `"cuda"` for fastmc's kernels; `"torch"` for stock PyTorch's kernels; or
            `"reference"` for the plain formulas, which are meant for checking results.

    Raises:
        ValueError: `name` is not a backend. An op inside the block raises it too, if the backend implements the op but
            cannot run that call.

    Example:
        >>> import torch
        >>> import fastmc
        >>> x = torch.randn(2, 4, 5, 8)
        >>> with fastmc.use_backend("reference"):
        ...     expected = fastmc.masked_attention(x, x, x)
        >>> torch.allclose(fastmc.masked_attention(x, x, x), expected, atol=1e-4)
        True
    """
    if name not in NAMES:
        raise ValueError(f"use_backend: name is {name!r}, but must be one of {NAMES}")
    previous, request.name = request.name, name
    try:
        yield
    finally:
        request.name = previous


class Choice(NamedTuple):
    """A backend's name, and the reason for choosing it that `FASTMC_EXPLAIN=1` prints."""

    backend: str
    reason: str


def choose(op: str, call: Any, *, explain: bool = True) -> Choice:
    """Choose one of our backends if it can run the call and stock torch is not faster, and otherwise "torch".

    The choice reads no tensor's values, so it is repeatable and never waits for a GPU.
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
    if requested in _WRITTEN_IN_PYTORCH:
        return Choice(requested, "it was requested")
    if op in OPS.get(requested, ()):
        if reason := _why_unable(requested, call):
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
        if obstacle := _why_unable(name, call):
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


def _why_unable(name: str, call: Any) -> str | None:
    """Return the reason why backend `name` cannot run the call, or None if it can."""
    if call[0].dtype not in FUSED_DTYPES:
        return f"no kernel takes {call[0].dtype}"
    return _BACKENDS[name].limit(call) or _untraced_refusal(name, call[0].device)


@private.constant_while_compiling
def _untraced_refusal(name: str, device: torch.device) -> str | None:
    """Call `refusal` in a way that `torch.compile` runs instead of tracing, since it may import modules."""
    return refusal(name, device)


@functools.cache
def refusal(name: str, device: torch.device) -> str | None:
    """Return the reason why backend `name` cannot run on `device`, or None. The answer is cached."""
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
    """Clear the cached plans, refusals and warnings. Tests call this after changing what a backend accepts."""
    signature.clear_caches()
    refusal.cache_clear()
    _warned.clear()
