"""The Triton backend. `docs/triton.md` describes it; the kernels are in `fastmc._kernels`."""

import functools
import importlib.metadata
import importlib.util
import os
from typing import Any

import torch

from fastmc import private
from fastmc.backends.interface import Decline
from fastmc.backends.triton import routing

OPS = ("trilinear_similarity", "bi_attention", "gated_gru", "recurrent", "episodic_memory")
DEVICE_TYPE, READS_PACKED_ROWS, TAKES_STACKS = "cuda", False, False
_OLDEST_CAPABILITY = (8, 0)


@functools.cache
def _installed() -> bool:
    return importlib.util.find_spec("triton") is not None


def _interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def describe() -> str:
    if not _installed():
        return "Triton is not installed"
    try:
        name = f"Triton {importlib.metadata.version('triton')}"
    except importlib.metadata.PackageNotFoundError:  # nightly builds ship it under another name
        name = "Triton"
    if _interpreted():
        return f"{name}, in its interpreter"
    return name if torch.cuda.is_available() else f"{name}, but torch sees no GPU"


def launcher(op: str) -> Any:
    from fastmc.backends.triton.replay import ReplayingLauncher

    return ReplayingLauncher(importlib.import_module(f"{__name__}.{op}"))


def declines(device: torch.device, call: Any = None) -> Decline | None:
    if reason := (call is not None and routing.why_too_wide(call)) or why_unusable(device):
        return Decline(reason)
    return Decline(reason, is_able=True) if call is not None and (reason := routing.why_slower(call)) else None


@private.constant_while_compiling
def why_unusable(device: torch.device) -> str | None:
    """Why the backend cannot run on `device`, or None if it can."""
    if not _installed():
        return "Triton is not installed; it comes with torch's CUDA builds"
    if device.type == "cpu" and _interpreted():
        return None
    if device.type != "cuda":
        return f"Triton takes CUDA tensors, or CPU tensors with TRITON_INTERPRET=1, and these are on {device}"
    if torch.version.hip:
        return "the Triton kernels are written for NVIDIA cards"
    # Fake CUDA tensors can be traced with no GPU present.
    if torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability(device)
        if (major, minor) < _OLDEST_CAPABILITY:
            return f"the Triton kernels need compute capability 8.0, and {device} has {major}.{minor}"
    return None
