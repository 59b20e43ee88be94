"""The internal op that runs a whole frozen `TransformerEncoderLayer` in one call."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmc import reference
from fastmc.backends import stock
from fastmc.backends.calls import EncoderLayer, MaskedAttention, SelfAttention
from fastmc.backends.stock.dtypes import in_one_dtype
from fastmc.ops import cases
from fastmc.ops.self_attention import in_three_steps
from fastmc.runtime.arguments import Arguments
from fastmc.runtime.planning import Op
from fastmc.runtime.record import Case, OpRecord

_PARTS = ("self_attn.in_proj", "self_attn.out_proj", "linear1", "linear2", "norm1", "norm2")


def _build(
    input: Tensor,
    padding: Tensor | None,
    is_causal: bool,
    skips_padding: bool,
    weights: tuple[Tensor, ...],
    heads: int,
    batch_first: bool,
    norm_first: bool,
    is_gelu: bool,
    first_eps: float,
    second_eps: float,
) -> tuple[EncoderLayer, Arguments]:
    check, width, inner = Arguments("TransformerEncoderLayer", "src", input), weights[2].shape[0], weights[4].shape[0]
    check.shaped("src", input, (*input.shape[:2], width), "the layer's d_model")
    if padding is not None:
        check.tensor("src_key_padding_mask", padding)
        shape = input.shape[:2] if batch_first else input.shape[1::-1]
        check.shaped("src_key_padding_mask", padding, tuple(shape), "an entry for each position")
    shapes = (3 * width, width), (width, width), (inner, width), (width, inner), (width,), (width,)
    for index, (name, sizes) in enumerate(zip(_PARTS, shapes, strict=True)):
        check.required(f"{name}.weight", weights[2 * index], sizes, "the layer's own sizes")
        check.optional(f"{name}.bias", weights[2 * index + 1], sizes[:1], "the layer's own sizes")
    flags = bool(batch_first), bool(is_causal), bool(norm_first), bool(is_gelu)
    return EncoderLayer(
        input, padding, weights, heads, *flags, float(first_eps), float(second_eps), skips_padding
    ), check


def _formula(attend: Callable[[MaskedAttention], list[Tensor]], call: EncoderLayer) -> list[Tensor]:
    x, padding, weights = in_one_dtype(call)[:3]

    def attention(x: Tensor) -> Tensor:
        options = call.heads, call.batch_first, call.is_causal, False, False, False
        return in_three_steps(
            attend, SelfAttention(x, padding, weights[0], weights[1], weights[2], weights[3], *options)
        )[0]

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if call.is_gelu else F.relu)(F.linear(x, *weights[4:6])), *weights[6:8])

    for block, index, eps in (attention, 8, call.first_eps), (feed_forward, 10, call.second_eps):
        norm = partial(
            F.layer_norm, normalized_shape=x.shape[2:], weight=weights[index], bias=weights[index + 1], eps=eps
        )
        x = x + block(norm(x)) if call.norm_first else norm(x + block(x))
    if padding is not None and call.skips_padding:
        x = x.masked_fill((padding if call.batch_first else padding.t()).unsqueeze(2), 0)
    return [x]


def _flops(call: EncoderLayer) -> int:
    width, inner, length = call.input.shape[2], call.weights[4].shape[0], call.input.shape[int(call.batch_first)]
    return 4 * call.input.numel() * (2 * width + inner + length)


def _cases() -> Iterator[Case]:
    layers = *cases.linear(96, 32), *cases.linear(32, 32), *cases.linear(40, 32), *cases.linear(32, 40)
    tensors = torch.randn(4, 9, 32), ~cases.mask(9), False, True, (*layers, *torch.randn(4, 32))
    yield Case("", encoder_layer, (*tensors, 2, True, False, True, 1e-5, 1e-5))


# Call this with the arguments of `_build`, outside autocast, for a contiguous 3-D input. `padding` must be bool.
encoder_layer = Op(
    OpRecord(
        "encoder_layer",
        EncoderLayer,
        _build,
        shapes=lambda call: [tuple(call.input.shape)],
        flops=_flops,
        reference=partial(_formula, reference.masked_attention),
        stock=partial(_formula, stock.masked_attention),
        exported=partial(_formula, stock.masked_attention),
        cases=_cases,
        has_backward=False,
    )
)
