"""What both launchers share: calling a function of the extension on the current stream of the call's device."""

from collections.abc import Sequence

from torch import Tensor

from fastmc.backends.calls import MaskedAttention, VarlenAttn
from fastmc.backends.cuda import runtime

Call = MaskedAttention | VarlenAttn


def forward(function: str, call: Call, outputs: Sequence[Tensor], saved: Sequence[Tensor]) -> None:
    index = runtime.index_of(call.query.device)
    with runtime.guard(index):
        getattr(runtime.module(), function)(call, outputs, saved, runtime.probe(index), runtime.stream(index))


def backward(
    function: str, call: Call, saved: Sequence[Tensor], output_grads: Sequence[Tensor | None], grads: Call
) -> None:
    statistics, *outputs = saved
    # The kernels need contiguous statistics, and a saved-tensor hook may have returned them in another layout.
    saved = [statistics.contiguous(), *outputs]
    index = runtime.index_of(call.query.device)
    with runtime.guard(index):
        device, stream = runtime.probe(index), runtime.stream(index)
        getattr(runtime.module(), function)(call, saved, output_grads, grads, device, stream)
