"""The Triton backend. `docs/triton.md` describes it; the kernels are in `fastmc._kernels`."""

import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
from pathlib import Path
from typing import Any

import torch

from fastmc import private
from fastmc.backends.interface import Decline
from fastmc.backends.triton import routing

OPS = ("trilinear_similarity", "bi_attention", "gated_gru", "recurrent", "episodic_memory", "scan")
DEVICE_TYPE, READS_PACKED_ROWS, TAKES_STACKS = "cuda", False, False
_OLDEST_CAPABILITY = (8, 0)
trial_sizes = routing.trial_sizes


@functools.cache
def _installed() -> bool:
    return importlib.util.find_spec("triton") is not None


def _interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def _name() -> str:
    try:
        return f"Triton {importlib.metadata.version('triton')}"
    except importlib.metadata.PackageNotFoundError:  # nightly builds ship it under another name
        return "Triton"


def describe() -> str:
    if not _installed():
        return "Triton is not installed"
    name = _name()
    if _interpreted():
        return f"{name}, in its interpreter"
    if not torch.cuda.is_available():
        return f"{name}, but torch sees no GPU"
    reason = why_unusable(torch.device("cuda", torch.cuda.current_device()))
    return f"unavailable: {reason}" if reason else f"{name}; ready"


def fingerprint() -> str:
    """Triton builds its launchers with a C compiler, so installing one must bring a new trial too."""
    package = Path(__file__).parents[2]
    patterns = "_kernels/*.py", "backends/triton/**/*.py", "cells/traced/graph.py", "cells/traced/gradients.py"
    sources = sorted(path for pattern in patterns for path in package.glob(pattern))
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return f"{_name()} {compiler} {hashlib.sha256(b''.join(map(Path.read_bytes, sources))).hexdigest()}"


def launcher(op: str) -> Any:
    from fastmc.backends.triton.replay import ReplayingLauncher

    module = "traced_scan" if op == "scan" else op  # `scan.py` launches the built-in cells' time loop.
    return ReplayingLauncher(importlib.import_module(f"{__name__}.{module}"))


def declines(device: torch.device, call: Any = None) -> Decline | None:
    if call is not None and (decline := routing.declines(call)):
        return decline
    return Decline(reason) if (reason := why_unusable(device)) else None


@private.constant_while_compiling
def why_unusable(device: torch.device) -> str | None:
    """Why the backend cannot run on `device`, or None if it can."""
    if torch.version.hip and device.type == "cuda":
        return "the Triton kernels are written for NVIDIA cards"
    if not _installed():
        return "Triton is not installed; it comes with torch's CUDA builds"
    if device.type == "cpu" and _interpreted():
        return None
    if device.type != "cuda":
        return f"Triton takes CUDA tensors, or CPU tensors with TRITON_INTERPRET=1, and these are on {device}"
    # Fake CUDA tensors can be traced with no GPU present.
    if torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability(device)
        if (major, minor) < _OLDEST_CAPABILITY:
            return f"the Triton kernels need compute capability 8.0, and {device} has {major}.{minor}"
    return None
