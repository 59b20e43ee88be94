"""Running torch's `TransformerEncoder`, `TransformerDecoder` and `Transformer` on the kept positions alone.

A stack gathers its kept positions into rows, runs each layer on them, and scatters the result. If a call cannot be
gathered, it runs padded and zeroes the padding afterwards, so that its result is the same.
"""

import inspect
import threading
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fastmc import private, user_code
from fastmc.adapters.adapter import Arguments
from fastmc.adapters.transformers import layers
from fastmc.adapters.transformers.encoder import Encoder, StackAdapter
from fastmc.adapters.transformers.torch_rows import (
    DECODER_LAYERS,
    ENCODER_LAYERS,
    Layers,
    heads,
    in_layout,
    is_batch_first,
    run_layer,
)
from fastmc.nn import torch_masks
from fastmc.nn.torch_masks import hidden_by, is_mask
from fastmc.tracing import can_read_values
from fastmc.unpadded import RowAttention, Rows, with_finite_padding, with_zero_padding

# Interpreting a call's masks. If a mask does not fit its input, the call runs padded, and that code raises the error.


def _kept(stack: Any, x: Tensor, padding: Tensor | None) -> Tensor | None:
    """The positions that `padding` keeps, with the leading dimensions of `x`, or None if it is not a mask for `x`."""
    if padding is None or not is_mask(padding) or x.is_nested or padding.dim() != x.dim() - 1:
        return None
    kept = in_layout(~hidden_by(padding), is_batch_first(stack))
    # The shapes are not compared while a graph is recorded, since that would fix them at the example's sizes.
    return kept if not can_read_values(padding) or (kept.shape == x.shape[:-1] and kept.device == x.device) else None


def _rows(stack: Any, x: Tensor, kept: Tensor | None) -> Rows:
    batch_first = is_batch_first(stack)
    kept = x.new_ones(x.shape[:2], dtype=torch.bool) if kept is None else kept
    return Rows(in_layout(kept, batch_first), batch_first)


def _may_attend_to(padding: Tensor | None, has_other_mask: bool, is_self_attention: bool) -> bool:
    """Whether a kept query may give weight to the padding. It does if that is finite, and it can see no other key."""
    if padding is None or padding.dtype == torch.bool or not (hidden_by(padding) & padding.isfinite()).any():
        return False
    return has_other_mask or (not is_self_attention and bool(hidden_by(padding).all(-1).any()))


def _attention(
    stack: Any, queries: Rows, keys: Rows, mask: Tensor | None, padding: Tensor | None, is_causal: bool | None
) -> RowAttention | None:
    """Translate torch's attention mask, padding mask and `is_causal` for the rows, or return None if they cannot be."""
    (batch, length), is_self_attention = queries.kept.shape, queries is keys
    scores = length, keys.kept.shape[1]
    if len(keys.kept) != batch:
        return None
    if mask is not None and (not is_mask(mask) or mask.shape not in (scores, (batch * heads(stack), *scores))):
        return None
    mask, is_causal = torch_masks.simplified(stack, mask, is_causal or None)
    if _may_attend_to(padding, mask is not None or (is_causal and not is_self_attention), is_self_attention):
        return None
    if mask is not None:
        mask = mask if mask.dim() == 2 else mask.unflatten(0, (batch, -1))
        mask = ~mask if mask.dtype == torch.bool else mask  # In the ops, True keeps a key.
    if padding is not None and (padding.requires_grad or not torch_masks.adds_no_bias(padding)):
        mask = torch_masks.with_bias(mask, padding[:, None, None])  # It also biases the kept keys, or needs a gradient.
    return RowAttention(queries, keys, mask, is_causal)


def _can_gather(stack: Any, stock: type[Module], kind: Layers, *masks: Tensor) -> bool:
    return all(map(can_read_values, masks)) and not (
        user_code.replaced_code(stack, stock) or kind.stack_obstacle(stack)
    )


def _norm_and_scatter(stack: Any, x: Tensor, rows: Rows, input: Tensor) -> Tensor:
    output = rows.scatter(x if stack.norm is None else stack.norm(x))
    if stack.norm is None and not input.is_contiguous() and all(layer.norm_first for layer in stack.layers):
        return torch.empty_like(input, dtype=output.dtype).copy_(output)  # Residual sums keep the input's strides.
    return output


# The classes that replace torch's stacks.


class _Reading(threading.local):
    def __init__(self) -> None:
        self.encoder: Module | None = None  # The encoder whose padding this thread's decoder is about to read.


_READING = _Reading()


class _Encoder(Encoder):
    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        padding = src_key_padding_mask
        kept = _kept(self, src, padding)
        if kept is None or (can_read_values(kept) and kept.all()):
            return super().forward(src, mask, padding, is_causal)
        if _READING.encoder is self:
            return super().forward(with_finite_padding(src, kept), mask, padding, is_causal)
        if src.dim() == 3 and _can_gather(self, torch.nn.TransformerEncoder, ENCODER_LAYERS, kept):
            rows = _rows(self, src, kept)
            if self_attention := _attention(self, rows, rows, mask, padding, is_causal):
                layers.warn_of_masks(self.layers[0], src, mask, padding, is_causal)
                x = rows.gather(src)
                for layer in self.layers:
                    layers.warn_of_parts(layer, src)
                    x = run_layer(layer, x, self_attention)
                return _norm_and_scatter(self, x, rows, src)
        return with_zero_padding(super().forward(with_finite_padding(src, kept), mask, padding, is_causal), kept)


class _Decoder(torch.nn.TransformerDecoder):
    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        padding, memory_padding = tgt_key_padding_mask, memory_key_padding_mask
        rest = tgt_mask, memory_mask, padding, memory_padding, tgt_is_causal, memory_is_causal
        kept, memory_kept = _kept(self, tgt, padding), _kept(self, memory, memory_padding)
        masks = [x for x in (kept, memory_kept) if x is not None]
        has_bad_mask = len(masks) != (padding is not None) + (memory_padding is not None)
        if has_bad_mask or all(can_read_values(x) and x.all() for x in masks):
            return super().forward(tgt, memory, *rest)
        if tgt.dim() == memory.dim() == 3 and _can_gather(self, torch.nn.TransformerDecoder, DECODER_LAYERS, *masks):
            rows, memory_rows = _rows(self, tgt, kept), _rows(self, memory, memory_kept)
            self_attention = _attention(self, rows, rows, tgt_mask, padding, tgt_is_causal)
            cross_attention = _attention(self, rows, memory_rows, memory_mask, memory_padding, memory_is_causal)
            if self_attention and cross_attention:
                x, memory = rows.gather(tgt), memory_rows.gather(memory)
                for layer in self.layers:
                    x = run_layer(layer, x, self_attention, memory, cross_attention)
                return _norm_and_scatter(self, x, rows, tgt)
        memory = memory if memory_kept is None else with_finite_padding(memory, memory_kept)
        if kept is None:
            return super().forward(tgt, memory, *rest)
        return with_zero_padding(super().forward(with_finite_padding(tgt, kept), memory, *rest), kept)


class _Transformer(torch.nn.Transformer):
    """Makes the encoder treat its padded positions as stock torch does, whenever the decoder can attend to them.

    That happens if `memory_key_padding_mask` is missing, or hides less than `src_key_padding_mask` does.
    """

    def forward(
        self,
        src: Tensor,
        tgt: Tensor,
        src_mask: Tensor | None = None,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        padding, memory_padding = src_key_padding_mask, memory_key_padding_mask
        masks = src_mask, tgt_mask, memory_mask, padding, tgt_key_padding_mask, memory_padding
        is_read = padding is not None and _may_read(
            padding, memory_padding, memory_mask is not None or memory_is_causal
        )
        is_read = is_read or not _reads_as_torch_does(self.decoder)
        previous, _READING.encoder = _READING.encoder, self.encoder if is_read else None
        try:
            return super().forward(src, tgt, *masks, src_is_causal, tgt_is_causal, memory_is_causal)
        finally:
            _READING.encoder = previous


def _reads_as_torch_does(decoder: Module) -> bool:
    """Whether the decoder is sure to obey its mask of the memory. The user's code may not."""
    return isinstance(decoder, _Decoder) and not (
        user_code.skipped_code(decoder, torch.nn.TransformerDecoder)
        or any(user_code.skipped_code(x, DECODER_LAYERS.stock, private.FEED_FORWARD_BLOCK) for x in decoder.layers)
        or any(user_code.skipped_code(x.multihead_attn, torch.nn.MultiheadAttention) for x in decoder.layers)
    )


def _may_read(padding: Tensor, memory_padding: Tensor | None, has_other_mask: bool) -> bool:
    """Whether the decoder may attend to a position that the encoder treats as padding."""
    if not is_mask(padding) or (memory_padding is padding and padding.dtype == torch.bool):
        return False
    if not can_read_values(padding):
        return True
    if memory_padding is None or not is_mask(memory_padding) or memory_padding.shape != padding.shape:
        return bool(hidden_by(padding).any())
    return bool((hidden_by(padding) & ~hidden_by(memory_padding)).any()) or _may_attend_to(
        memory_padding, has_other_mask, False
    )


class _Unpadded(StackAdapter):
    """The adapter for one of the three stacks. `layers` is None for `Transformer`, which has no layers of its own."""

    def __init__(self, stock: type[Module], ours: type[Module], layers: Layers | None) -> None:
        super().__init__(f"torch.nn.{stock.__name__} without padding", stock, ours)
        self.layers = layers

    def recognises(self, module: Any) -> bool:
        return isinstance(module, self.stock)

    def obstacle(self, module: Any) -> str | None:
        forward = inspect.unwrap(type(module).forward)
        if forward is not self.stock.forward and "forward" not in forward.__code__.co_names:
            return f"its forward does not call that of torch.nn.{self.stock.__name__}"
        if self.layers is None:
            skips = isinstance(module.encoder, _Encoder) or isinstance(module.decoder, _Decoder)
            return None if skips else "neither its encoder nor its decoder does"
        if len(module.layers) == 0:
            return "it has no layers"
        return (
            super().obstacle(module)
            or user_code.replaced_code(module, self.stock)
            or self.layers.stack_obstacle(module)
        )

    def kept_positions(self, module: Any, args: Arguments, options: dict[str, Any]) -> Tensor | None:
        name = "src_key_padding_mask" if self.stock is torch.nn.TransformerEncoder else "tgt_key_padding_mask"
        names = list(inspect.signature(type(module).forward).parameters)
        if name not in names:  # The subclass takes *args, and passes them on.
            names = list(inspect.signature(self.stock.forward).parameters)
        padding = options.get(name, dict(zip(names[1:], args, strict=False)).get(name))
        if padding is None or not is_mask(padding):
            return None
        return in_layout(~hidden_by(padding), module.batch_first if self.layers is None else is_batch_first(module))


ADAPTERS = (
    _Unpadded(torch.nn.TransformerEncoder, _Encoder, ENCODER_LAYERS),
    _Unpadded(torch.nn.TransformerDecoder, _Decoder, DECODER_LAYERS),
    _Unpadded(torch.nn.Transformer, _Transformer, None),
)
