"""Chooses the backend of each call. No op or module picks one by itself."""

import os
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from fastmc import private
from fastmc.backends import AUTOMATIC, FUSED_DTYPES, KERNELS, ON_GPU, signature
from fastmc.backends.interface import Decline
from fastmc.runtime.first_use import verdicts
from fastmc.runtime.first_use.describing import quick_key
from fastmc.runtime.record import RECORDS, OpRecord

NAMES = ("reference", "torch", *KERNELS)  # The first two are written in PyTorch, and can run every call.
_GPU_OPS = {op for backend in ON_GPU.values() for op in backend.OPS}
_EXPLAIN = os.environ.get("FASTMC_EXPLAIN", "0") not in ("", "0")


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

    Forced GPU kernels skip the trial that they otherwise have before their first use, and raise if they fail.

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


class DeclinedError(ValueError):
    """The backend that was requested cannot run a call."""


class Choice(NamedTuple):
    """A backend's name, and the reason for choosing it that `FASTMC_EXPLAIN=1` prints."""

    backend: str
    reason: str


_on_gpu_lately: signature.SignatureCache[Choice] = signature.SignatureCache()  # by `quick_key`


def _quick_key(op: str, call: Any) -> bytes | None:
    """The key for an automatic choice on a GPU, or None if that must be made afresh."""
    if torch.compiler.is_compiling() or not call[0].is_cuda or request.name or private.is_intercepted():
        return None
    return quick_key(RECORDS[op], call, None) if op in _GPU_OPS else None


def choose(op: str, call: Any, *, explain: bool = True) -> Choice:
    """Choose one of our backends if it can run the call and stock torch is not faster, and otherwise "torch".

    The choice reads no tensor's values. On a GPU, the first call of its kind waits here for the kernels' trial.
    """
    key = _quick_key(op, call)
    if (choice := _on_gpu_lately.get(key) if key else None) is None:
        choice = _choose(op, call)
        if key:
            _on_gpu_lately.keep(key, choice)
    if _EXPLAIN and explain and not torch.compiler.is_compiling():
        _explain(op, call, choice)
    return choice


def choose_in_graph(op: OpRecord, name: str, call: Any, training: bool) -> Choice:
    """Make the choice between the GPU backend `name` and "torch" that was left open when a graph was traced."""
    if (choice := _on_gpu_lately.get(key := quick_key(op, call, training))) is None:
        # A stored graph may run on another device than the one that it was traced for.
        if decline := _decline(name, call):
            _warn_once(op.name, decline.reason)
        choice = Choice("torch", decline.reason) if decline else _by_verdict(op, name, call, training)
        _on_gpu_lately.keep(key, choice)
    if _EXPLAIN:
        _explain(op.name, call, choice)
    return choice


def _explain(op: str, call: Any, choice: Choice) -> None:
    first = call[0]
    where = f"{op} {tuple(first.shape)} {str(first.dtype).removeprefix('torch.')} on {first.device}"
    print(f"fastmc: {where} runs on {choice.backend!r}: {choice.reason}", file=sys.stderr)


def _choose(op: str, call: Any) -> Choice:
    device, requested = call[0].device, request.name
    if requested and requested not in NAMES:
        raise ValueError(f"FASTMC_BACKEND is {requested!r}, but must be one of {NAMES}")
    if requested in KERNELS and op in KERNELS[requested].OPS:
        if (decline := _decline(requested, call)) and not decline.is_able:
            raise DeclinedError(f"{op}: the {requested!r} backend was requested, but {decline.reason}")
        return Choice(requested, "it was requested")
    if requested and requested not in KERNELS:
        return Choice(requested, "it was requested")
    if device.type == "meta":
        return Choice("reference", "meta tensors have no values to compute")
    if call[0].dtype not in FUSED_DTYPES:
        return Choice("torch", f"no kernel takes {call[0].dtype}")
    if device.type != "cpu" and RECORDS[op].is_slow_only_on_cpu:
        return Choice("torch", "torch's own kernel is slow only on a CPU")

    reason = f"it has no kernels for {device.type} tensors"
    for name, backend in KERNELS.items():
        if device.type != backend.DEVICE_TYPE or op not in backend.OPS:
            continue
        if not (decline := _decline(name, call)):
            if device.type == "cuda":
                return _on_gpu(RECORDS[op], name, call)
            return Choice(name, "its kernels serve the call")
        if decline.is_silent:
            return Choice("torch", decline.reason)
        if not decline.is_able:
            reason = decline.reason
        elif getattr(call, "dropout_p", 0) > 0:
            return Choice(name, "with dropout, one backend serves both gradient modes")
        elif _is_deterministic():
            return Choice(name, "deterministic algorithms are on, and our kernels give repeatable bits")
        else:
            return Choice("torch", decline.reason)
    _warn_once(op, reason)
    return Choice("torch", reason)


def _on_gpu(op: OpRecord, name: str, call: Any) -> Choice:
    """Choose between "torch" and a GPU backend that is able to run the call."""
    # A trial needs real, ordinary tensors, which are those that have a signature.
    is_deferred = torch.compiler.is_compiling()
    if not is_deferred and private.is_intercepted():
        is_deferred = private.is_making_a_graph() or private.is_transformed(call)
    is_deferred = is_deferred or signature.signature(op.tensors(call)) is None
    if (is_deferred or _is_deterministic()) and op.is_fused_in_torch(call):
        return Choice("torch", "torch has a fused kernel for just this call")
    if is_deferred:
        return Choice(AUTOMATIC, "the registered op chooses when it runs")
    return _by_verdict(op, name, call)


def _by_verdict(op: OpRecord, name: str, call: Any, graph_trains: bool | None = None) -> Choice:
    verdict = verdicts.verdict(op, name, call, graph_trains)
    if verdict.is_fault:
        _warn_once(op.name, verdict.reason)
    return Choice(name if verdict.is_ours else "torch", verdict.reason)


def _decline(name: str, call: Any) -> Decline | None:
    if call[0].dtype not in FUSED_DTYPES:
        return Decline(f"no kernel takes {call[0].dtype}")
    return KERNELS[name].declines(call[0].device, call)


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
    """Clear the cached plans, verdicts and warnings. Tests call this after changing what a backend accepts."""
    signature.clear_caches()
    verdicts.forget()
    _warned.clear()
