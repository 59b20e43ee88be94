"""Launches `varlen_attn`, on the kernels of `masked_attention`. They read the offsets on the device."""

from functools import partial

import torch
from torch import Tensor

from fastmc.backends.calls import VarlenAttn
from fastmc.backends.cuda import launching, runtime

NEEDS_OUTPUTS = True


def allocate_saved(call: VarlenAttn) -> list[Tensor]:
    """Allocate the softmax statistics: each query's largest score, and the inverse of its sum of exponentials."""
    rows, heads, _ = call.query.shape
    return [call.query.new_empty(heads, rows, runtime.module().ROW_STATISTICS, dtype=torch.float32)]


forward = partial(launching.forward, "varlen_attn_forward")
backward = partial(launching.backward, "varlen_attn_backward")
