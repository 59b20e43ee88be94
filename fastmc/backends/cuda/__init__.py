"""The backend that runs attention on the CUDA C++ extension, `_fastmc_cuda`. `docs/cuda.md` describes it."""

import hashlib
from pathlib import Path
from typing import Any

import torch

from fastmc import private
from fastmc.backends.cuda import routing, runtime
from fastmc.backends.cuda.launching import AttentionLauncher
from fastmc.backends.interface import Decline

OPS = ("masked_attention", "varlen_attn")
DEVICE_TYPE, READS_PACKED_ROWS, TAKES_STACKS = "cuda", False, False
_NOT_NVIDIA = "the CUDA kernels are written for NVIDIA cards"
launcher, trial_sizes = AttentionLauncher, routing.trial_sizes


def _describe_build() -> str:
    module = runtime.module()
    major, minor = divmod(module.RUNTIME_VERSION // 10, 100)
    return f"built with CUDA {major}.{minor} for {module.ARCHITECTURES}"


def describe() -> str:
    """Say how the extension was built and whether it can run here, for `fastmc info`."""
    if torch.version.hip:
        return f"unavailable: {_NOT_NVIDIA}"
    try:
        build = _describe_build()
    except ImportError as error:
        return f"unavailable: {error}"
    if not runtime.device_count():
        return f"{build}; no device is present"
    reason = why_unusable(torch.device(runtime.DEVICE_TYPE))
    return f"unavailable: {reason}" if reason else f"{build}; ready"


def declines(device: torch.device, call: Any = None) -> Decline | None:
    reason = (call is not None and routing.why_too_wide(call)) or why_unusable(device)
    return Decline(reason) if reason else None


def fingerprint() -> str:
    return hashlib.sha256(Path(str(runtime.module().__file__)).read_bytes()).hexdigest()


@private.constant_while_compiling
def why_unusable(device: torch.device) -> str | None:
    """Return the reason why the kernels cannot run on `device`, or None if they can."""
    if device.type != runtime.DEVICE_TYPE:
        return f"the CUDA kernels take CUDA tensors, and these are on {device.type}"
    if torch.version.hip:
        return _NOT_NVIDIA
    try:
        runtime.module()
    except ImportError as error:
        return str(error)
    if not runtime.device_count():
        return "no CUDA device is present"
    try:
        runtime.probe(runtime.index_of(device))
    except RuntimeError as error:
        return (
            f"_fastmc_cuda, {_describe_build()}, cannot run on {device} ({error}); update the driver, or reinstall "
            "fastmc with a toolkit that the driver supports and this device in TORCH_CUDA_ARCH_LIST"
        )
    return None
