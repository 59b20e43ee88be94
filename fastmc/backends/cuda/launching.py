"""Calls the extension on the current stream of a call's device. csrc/cuda/attention.cpp chooses the kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastmc.backends.calls import MaskedAttention, VarlenAttn
from fastmc.backends.cuda import runtime

Call = MaskedAttention | VarlenAttn


class AttentionLauncher:
    NEEDS_OUTPUTS = True

    def __init__(self, op: str) -> None:
        self._forward, self._backward = f"{op}_forward", f"{op}_backward"

    def allocate_saved(self, call: Call) -> list[Tensor]:
        """Allocate the softmax statistics: each query's largest score, and the inverse of its sum of exponentials."""
        rows = call.query.shape[1::-1] if isinstance(call, VarlenAttn) else call.query.shape[:3]
        return [call.query.new_empty(*rows, runtime.module().ROW_STATISTICS, dtype=torch.float32)]

    def forward(self, call: Call, outputs: Sequence[Tensor], saved: Sequence[Tensor]) -> None:
        self._launch(self._forward, call, outputs, saved)

    def backward(self, call: Call, saved: Sequence[Tensor], output_grads: Sequence[Tensor | None], grads: Call) -> None:
        # The kernels need contiguous statistics, and a saved-tensor hook may have returned them in another layout.
        self._launch(self._backward, call, [saved[0].contiguous(), *saved[1:]], output_grads, grads)

    def _launch(self, function: str, call: Call, *tensors: object) -> None:
        index = runtime.index_of(call.query.device)
        with runtime.guard(index):
            getattr(runtime.module(), function)(call, *tensors, runtime.probe(index), runtime.stream(index))
