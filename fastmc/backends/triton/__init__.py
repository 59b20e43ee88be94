"""The Triton backend. `docs/triton.md` describes it; the kernels are in `fastmc._kernels`."""

import importlib.metadata
import importlib.util
import os

import torch

from fastmc.backends.triton.routing import handover, limit

__all__ = ["describe", "handover", "limit", "refusal"]

_OLDEST_CAPABILITY = (8, 0)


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


def refusal(device: torch.device) -> str | None:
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
