"""What every launcher needs: the card, views of tensors, and the launch itself."""

import functools
import math
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from fastmc import private
from fastmc._kernels.tiles import STRIDE_SCALE, View
from fastmc.backends.triton import replay

ALL_REGISTERS = 255
BFLOAT16_WORKS = not triton.knobs.runtime.interpret
_STRIDE_SCALE: int = STRIDE_SCALE.value
HOPPER_SHARED_MEMORY = 227 * 1024
_UNCHANGED = nullcontext()


class Config(NamedTuple):
    """One compilation of a kernel. `plan` is its last argument."""

    plan: Any
    warps: int = 4
    stages: int = 2
    registers: int | None = None  # without a limit, the assembler may spill to reach a round number


@functools.cache
def shared_memory(device: torch.device) -> int:
    """Bytes that one program may use. The interpreter takes an H100's tiles."""
    if device.type != "cuda":
        return HOPPER_SHARED_MEMORY
    return int(triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"])


def arithmetic(dtype: torch.dtype) -> str:
    """How products are taken: "half", "tf32" or "ieee"."""
    if dtype == torch.bfloat16 and not BFLOAT16_WORKS:
        raise ValueError("Triton's interpreter gives wrong numbers in bfloat16: use float32 or float16 there")
    if dtype != torch.float32:
        return "half"
    return "tf32" if private.allows_tf32() else "ieee"


def precision(kind: str) -> str:
    """`tl.dot`'s setting for a kind of arithmetic. Its default would be TF32."""
    return "tf32" if kind == "tf32" else "ieee"


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def tile_for(width: int, limit: int) -> int:
    """The smallest tile that covers `width`, from 16 to `limit`."""
    return min(max(16, 1 << (width - 1).bit_length()), limit)


def view(x: Tensor) -> View:
    """`x` [B,T,*] or [B,*], which must be laid out as a `View` is. A fresh tensor is."""
    return View(x, x.stride(0) * _STRIDE_SCALE)


def _fits_a_view(x: Tensor, width: int) -> bool:
    strides = x.stride()
    dense_rows = len(strides) == 2 or strides[1] == x.shape[2]
    return dense_rows and strides[-1] == 1 and strides[0] % math.gcd(width, 8) == 0 and x.data_ptr() % 16 == 0


def input_view(x: Tensor, width: int) -> View:
    """A view of `x` or of a copy. So every layout gets vector loads, and none causes a compilation."""
    return view(x if _fits_a_view(x, width) else x.clone(memory_format=torch.contiguous_format))


def grad_buffer(grad: Tensor | None, of: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Where a kernel writes the gradient of `of`: `grad` itself if it can. Call `deliver` afterwards."""
    dtype = dtype or of.dtype
    direct = grad is not None and grad.dtype == dtype and grad.is_contiguous()
    return grad if grad is not None and direct else of.new_empty(of.shape, dtype=dtype)


def deliver(grad: Tensor | None, buffer: Tensor) -> None:
    if grad is not None and grad is not buffer:
        grad.copy_(buffer)


def dense(x: Tensor | None) -> Tensor | None:
    """`x` or a copy, contiguous and aligned."""
    if x is None or (x.is_contiguous() and x.data_ptr() % 16 == 0):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def sum_into(grad: Tensor | None, partial: Tensor, dim: int) -> None:
    """Add up float32 partial sums, in a fixed order, and round once."""
    if grad is None:
        return
    if grad.dtype == torch.float32:
        torch.sum(partial, dim, out=grad)
    else:
        grad.copy_(partial.sum(dim))


def launch(kernel: Any, programs: int, device: torch.device, config: Config, *args: Any) -> None:
    """Run on `device` and its current stream."""
    if programs:
        elsewhere = device.type == "cuda" and device.index != torch.cuda.current_device()
        with torch.cuda.device(device) if elsewhere else _UNCHANGED:
            options = {"num_warps": config.warps, "num_stages": config.stages, "maxnreg": config.registers}
            replay.launch(functools.partial(kernel[(programs,)], **options), (*args, config.plan), programs)
