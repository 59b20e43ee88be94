"""Launches `masked_attention`. csrc/cuda/attention.cpp chooses the kernels."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from fastmc.backends import native
from fastmc.backends.calls import MaskedAttention
from fastmc.backends.cuda import runtime

NEEDS_OUTPUTS = True


def allocate_saved(call: MaskedAttention) -> list[Tensor]:
    """Each query's largest score and the inverse of its sum."""
    return [call.query.new_empty((*call.query.shape[:3], 2), dtype=torch.float32)]


def forward(call: MaskedAttention, outputs: Sequence[Tensor], saved: Sequence[Tensor]) -> None:
    _run(runtime.module().masked_attention_forward, call.query, call, outputs, saved)


def backward(
    call: MaskedAttention, saved: Sequence[Tensor], output_grads: Sequence[Tensor | None], grads: MaskedAttention
) -> None:
    # A hook on saved tensors may hand the statistics back in another layout.
    saved = [saved[0].contiguous(), *saved[1:]]
    _run(runtime.module().masked_attention_backward, call.query, call, saved, output_grads, grads)


def _run(entry: Callable[..., None], query: Tensor, *groups: Iterable[object]) -> None:
    def new_workspace(count: int) -> Tensor:
        return query.new_empty(count, dtype=torch.float32)

    index = runtime.index_of(query.device)
    with runtime.guard(index):
        entry(*map(native.fields, groups), new_workspace, runtime.probe(index), runtime.stream(index))
