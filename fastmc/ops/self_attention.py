"""The internal op for small self-attention in inference, which includes the projections of `nn.MultiheadAttention`.

At these sizes, the dozen views and two `linear` calls around `masked_attention` take longer than all the arithmetic.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmc import reference
from fastmc.backends import stock
from fastmc.backends.calls import MaskedAttention, SelfAttention
from fastmc.backends.stock.dtypes import in_one_dtype
from fastmc.ops import cases
from fastmc.runtime.arguments import Arguments
from fastmc.runtime.layouts import contiguous, transposed
from fastmc.runtime.planning import Op
from fastmc.runtime.record import Case, OpRecord


def is_small(input: Tensor) -> bool:
    """Above these sizes Python takes a small share of the time, and torch's matrix products are as fast as ours."""
    return 0 < (elements := input.numel()) <= 2**17 and elements * input.shape[2] <= 2**26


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
    check, width, why = Arguments("MultiheadAttention", "query", input), input.shape[2], "the module's embed_dim"
    if padding is not None:
        check.tensor("key_padding_mask", padding)
        shape = input.shape[:2] if batch_first else input.shape[1::-1]
        check.shaped("key_padding_mask", padding, tuple(shape), "an entry for each key")
    call = SelfAttention(
        input,
        padding,
        check.required("in_proj_weight", in_weight, (3 * width, width), why),
        check.optional("in_proj_bias", in_bias, (3 * width,), why),
        check.required("out_proj.weight", out_weight, (width, width), why),
        check.optional("out_proj.bias", out_bias, (width,), why),
        heads,
        *map(bool, (batch_first, is_causal, need_weights, average_weights, time_major and batch_first)),
    )
    return call, check


def _shapes(call: SelfAttention) -> list[tuple[int, ...]]:
    batch, length = call.input.shape[:2] if call.batch_first else call.input.shape[1::-1]
    weights = (batch, length, length) if call.average_weights else (batch, call.heads, length, length)
    return [tuple(call.input.shape), weights] if call.need_weights else [tuple(call.input.shape)]


def in_three_steps(attend: Callable[[MaskedAttention], list[Tensor]], call: SelfAttention) -> list[Tensor]:
    call = in_one_dtype(call)
    x = call.input if call.batch_first else call.input.transpose(0, 1)
    query, key, value = (
        F.linear(x, call.in_weight, call.in_bias).unflatten(2, (3, call.heads, -1)).permute(2, 0, 3, 1, 4)
    )
    keep, scale = None if call.padding is None else ~call.padding, query.shape[3] ** -0.5
    attended, *weights = attend(
        MaskedAttention(
            query,
            key,
            value,
            None,
            keep,
            None,
            None,
            0.0,
            scale,
            "top_left" if call.is_causal else "none",
            call.need_weights,
        )
    )
    order = (0, 2, 1, 3) if call.batch_first and not call.time_major else (2, 0, 1, 3)
    output = F.linear(attended.permute(order).flatten(2), call.out_weight, call.out_bias)
    return [
        output.transpose(0, 1) if call.time_major else output,
        *(y.mean(1) if call.average_weights else y for y in weights),
    ]


def _cases() -> Iterator[Case]:
    tensors = torch.randn(4, 9, 32), ~cases.mask(9), *cases.linear(96, 32), *cases.linear(32, 32)
    yield Case("", self_attention, (*tensors, 2, True, True, True, False, False))


# Call this with the arguments of `_build`, for a 3-D input. `padding` must be bool.
self_attention = Op(
    OpRecord(
        "self_attention",
        SelfAttention,
        _build,
        shapes=_shapes,
        flops=lambda call: 4 * call.input.numel() * (2 * call.input.shape[2] + call.input.shape[int(call.batch_first)]),
        reference=partial(in_three_steps, reference.masked_attention),
        stock=partial(in_three_steps, stock.masked_attention),
        exported=partial(in_three_steps, stock.masked_attention),
        cases=_cases,
        first_layout=lambda call, shape: transposed(shape) if call.time_major else contiguous(shape),
        has_backward=False,
    )
)
