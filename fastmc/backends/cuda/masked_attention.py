"""Launches `masked_attention`. csrc/cuda/attention.cpp chooses the kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastmc.backends.calls import MaskedAttention
from fastmc.backends.cuda import runtime

NEEDS_OUTPUTS = True


def allocate_saved(call: MaskedAttention) -> list[Tensor]:
    """Each query's largest score and the inverse of its sum."""
    batch, heads, rows, _ = call.query.shape
    return [call.query.new_empty(batch, heads, rows, runtime.module().ROW_STATISTICS, dtype=torch.float32)]


def forward(call: MaskedAttention, outputs: Sequence[Tensor], saved: Sequence[Tensor]) -> None:
    index = runtime.index_of(call.query.device)
    with runtime.guard(index):
        runtime.module().masked_attention_forward(call, outputs, saved, runtime.probe(index), runtime.stream(index))


def backward(
    call: MaskedAttention, saved: Sequence[Tensor], output_grads: Sequence[Tensor | None], grads: MaskedAttention
) -> None:
    # A hook on saved tensors may hand the statistics back in another layout.
    saved, index = [saved[0].contiguous(), *saved[1:]], runtime.index_of(call.query.device)
    with runtime.guard(index):
        queue = runtime.probe(index), runtime.stream(index)
        runtime.module().masked_attention_backward(call, saved, output_grads, grads, *queue)
