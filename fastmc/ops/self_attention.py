"""The fast path of `nn.MultiheadAttention`: small self-attention in inference on a CPU, as one native call.

That call includes the input and output projections. At these sizes, the dozen views and two `linear` calls of the
general path would take longer than all the arithmetic. Torch has a similar fast path.

This op does not raise on bad arguments. It declines any call that it does not recognise, and the module's general path
then either runs the call or reports the error.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastmc import backends
from fastmc.backends.calls import SelfAttention
from fastmc.runtime.arguments import Arguments
from fastmc.runtime.launching import allocator, contiguous, transposed
from fastmc.runtime.planning import PlannedOp, Runner

# Above these sizes Python takes a small share of the time, and torch's matrix products are as fast as ours.
MAX_INPUT_ELEMENTS = 2**17
_MAX_MULTIPLY_ADDS = 2**26  # in one projection


def _build(
    input: Tensor,
    padding: Tensor | None,
    in_weight: Tensor,
    in_bias: Tensor | None,
    out_weight: Tensor,
    out_bias: Tensor | None,
    heads: int,
    batch_first: bool,
    is_causal: bool,
    need_weights: bool,
    average_weights: bool,
    time_major: bool,
) -> tuple[SelfAttention, Arguments]:
    call = SelfAttention(
        input=input,
        padding=padding,
        in_weight=in_weight,
        in_bias=in_bias,
        out_weight=out_weight,
        out_bias=out_bias,
        heads=heads,
        batch_first=bool(batch_first),
        is_causal=bool(is_causal),
        need_weights=bool(need_weights),
        average_weights=bool(average_weights),
        time_major=time_major,
    )
    return call, Arguments("MultiheadAttention", "query", input)


def _is_supported(call: SelfAttention, batch: int, length: int) -> bool:
    input, width = call.input, call.input.shape[2]
    expected: list[tuple[Any, tuple[int, ...], torch.dtype]] = [
        (call.padding, (batch, length), torch.bool),
        (call.in_weight, (3 * width, width), input.dtype),
        (call.in_bias, (3 * width,), input.dtype),
        (call.out_weight, (width, width), input.dtype),
        (call.out_bias, (width,), input.dtype),
    ]
    if not 0 < input.numel() * width <= _MAX_MULTIPLY_ADDS or width % call.heads or torch.is_autocast_enabled("cpu"):
        return False
    return all(
        x is None or (isinstance(x, Tensor) and x.is_cpu and x.shape == shape and x.dtype == dtype)
        for x, shape, dtype in expected
    )


class _SelfAttention(PlannedOp):
    def runner(self, call: SelfAttention, backend: str, plain: bool) -> Runner:
        batch, length = call.input.shape[:2] if call.batch_first else call.input.shape[1::-1]
        if backend != "cpu" or not plain or not _is_supported(call, batch, length):
            return lambda _: ()
        layouts = [(transposed if call.batch_first and call.time_major else contiguous)(call.input.shape)]
        if call.need_weights:
            layouts.append(contiguous((batch, *([] if call.average_weights else [call.heads]), length, length)))
        launcher: Any = backends.launcher(backend, "self_attention")
        empty, dtype = allocator(call.input.device), call.input.dtype

        def run(call: SelfAttention) -> Sequence[Tensor]:
            outputs = [empty(sizes, strides, dtype) for sizes, strides in layouts]
            launcher.forward(call, outputs)
            return outputs

        return run


# Call this with the arguments of `_build`, with gradients off, for a 3-D input on a CPU. It returns the call's outputs,
# or an empty tuple if it declines.
self_attention = _SelfAttention("masked_attention", SelfAttention, _build)
