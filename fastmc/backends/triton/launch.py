"""What every launcher needs: the GPU's properties, tensors in the layouts that kernels take, and the launch itself."""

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
BFLOAT16_WORKS = not triton.knobs.runtime.interpret  # the tests repair the interpreter, and then set this
_STRIDE_SCALE: int = STRIDE_SCALE.value
HOPPER_SHARED_MEMORY = 227 * 1024
_NO_DEVICE_SWITCH = nullcontext()


class Config(NamedTuple):
    """The compile-time settings of a launch. `meta` is passed as the kernel's last argument."""

    meta: Any
    warps: int = 4
    stages: int = 2
    registers: int | None = None  # for each thread; without a limit, ptxas may spill to reach a round number


@functools.cache
def shared_memory(device: torch.device) -> int:
    """The bytes of shared memory that one program may use. The interpreter is treated as an H100."""
    if device.type != "cuda":
        return HOPPER_SHARED_MEMORY
    return int(triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"])


def arithmetic(dtype: torch.dtype) -> str:
    """The kind of arithmetic for matrix products in `dtype`: "half", "tf32" or "ieee"."""
    if dtype == torch.bfloat16 and not BFLOAT16_WORKS:
        raise ValueError("Triton's interpreter gives wrong numbers in bfloat16: use float32 or float16 there")
    if dtype != torch.float32:
        return "half"
    return "tf32" if private.allows_tf32() else "ieee"


def precision(kind: str) -> str:
    """`tl.dot`'s input precision for a kind of arithmetic. It is always passed, since the default is TF32."""
    return "tf32" if kind == "tf32" else "ieee"


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def tile_for(width: int, limit: int) -> int:
    """The smallest power of two that covers `width`, but at least 16 and at most `limit`."""
    return min(max(16, 1 << (width - 1).bit_length()), limit)


def view(x: Tensor) -> View:
    """Wrap `x` [B,T,*] or [B,*], which must already have a `View`'s layout, as a newly allocated tensor does."""
    return View(x, x.stride(0) * _STRIDE_SCALE)


def _fits_a_view(x: Tensor, width: int) -> bool:
    strides = x.stride()
    dense_rows = len(strides) == 2 or strides[1] == x.shape[2]
    return dense_rows and strides[-1] == 1 and strides[0] % math.gcd(width, 8) == 0 and x.data_ptr() % 16 == 0


def input_view(x: Tensor, width: int) -> View:
    """Wrap `x`, or a copy if its layout does not fit. Every layout then gets vector loads from one compiled kernel."""
    return view(x if _fits_a_view(x, width) else x.clone(memory_format=torch.contiguous_format))


def grad_buffer(grad: Tensor | None, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A tensor for a kernel to write the gradient of `like` in: `grad` itself if possible. Then call `copy_to_grad`."""
    dtype = dtype or like.dtype
    direct = grad is not None and grad.dtype == dtype and grad.is_contiguous()
    return grad if grad is not None and direct else like.new_empty(like.shape, dtype=dtype)


def copy_to_grad(grad: Tensor | None, buffer: Tensor) -> None:
    """Copy a `grad_buffer` into `grad`, unless they are one tensor or the gradient is not needed."""
    if grad is not None and grad is not buffer:
        grad.copy_(buffer)


def dense(x: Tensor | None) -> Tensor | None:
    """`x` if it is contiguous and aligned to 16 bytes, and otherwise such a copy."""
    if x is None or (x.is_contiguous() and x.data_ptr() % 16 == 0):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def empty_float32(like: Tensor, *shape: int) -> Tensor:
    """An uninitialised float32 tensor on the device of `like`."""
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
    """Launch `programs` programs of `kernel` on the current stream of `device`. With 0 programs, do nothing."""
    if programs:
        on_other_device = device.type == "cuda" and device.index != torch.cuda.current_device()
        with torch.cuda.device(device) if on_other_device else _NO_DEVICE_SWITCH:
            options = {"num_warps": config.warps, "num_stages": config.stages, "maxnreg": config.registers}
            replay.launch(functools.partial(kernel[(programs,)], **options), (*args, config.meta), programs)
