"""Launches `masked_attention`. csrc/cuda/attention.cpp chooses the kernels."""

from functools import partial

import torch
from torch import Tensor

from fastmc.backends.calls import MaskedAttention
from fastmc.backends.cuda import launching, runtime

NEEDS_OUTPUTS = True


def allocate_saved(call: MaskedAttention) -> list[Tensor]:
    """Allocate the softmax statistics: each query's largest score, and the inverse of its sum of exponentials."""
    batch, heads, rows, _ = call.query.shape
    return [call.query.new_empty(batch, heads, rows, runtime.module().ROW_STATISTICS, dtype=torch.float32)]


forward = partial(launching.forward, "masked_attention_forward")
backward = partial(launching.backward, "masked_attention_backward")
