"""Running torch's `TransformerEncoder`, `TransformerDecoder` and `Transformer` on the kept positions alone.

A stack gathers its kept positions into rows, runs each layer on them with `_run_layer`, and scatters the result. If a
call cannot be gathered, it runs padded and zeroes the padding afterwards, so that its result is the same.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from fastmc import private
from fastmc.adapters.adapter import Arguments
from fastmc.adapters.transformers.encoder import (
    Encoder,
    EncoderLayer,
    StackAdapter,
    additive,
    hidden_by,
    is_only_padding,
)
from fastmc.adapters.transformers.rowwise import LayerKind
from fastmc.unpadded import (
    RowAttention,
    Rows,
    attention_obstacle,
    can_gather,
    dropped,
    multihead,
    with_finite_padding,
    with_zero_padding,
)

# Running one layer on rows.


def _run_layer(
    layer: Any,
    x: Tensor,
    self_attention: RowAttention,
    memory: Tensor | None = None,
    cross_attention: RowAttention | None = None,
) -> Tensor:
    """Run an encoder layer on the rows `x`, or a decoder layer if `memory` and `cross_attention` are given."""

    def sublayer(x: Tensor, norm: Module, block: Callable[[Tensor], Tensor], dropout: Module | None) -> Tensor:
        change = block(norm(x) if layer.norm_first else x)
        x = x + change if dropout is None else dropped(dropout, change, residual=x)
        return x if layer.norm_first else norm(x)

    x = sublayer(x, layer.norm1, partial(multihead, layer.self_attn, self_attention), layer.dropout1)
    if cross_attention is not None:
        x = sublayer(
            x, layer.norm2, partial(multihead, layer.multihead_attn, cross_attention, memory=memory), layer.dropout2
        )
    norm = layer.norm2 if cross_attention is None else layer.norm3
    if (block := private.overridden_feed_forward(layer)) is not None:
        return sublayer(x, norm, block, None)
    return sublayer(
        x, norm, partial(_feed_forward, layer), layer.dropout2 if cross_attention is None else layer.dropout3
    )


def _feed_forward(layer: Any, x: Tensor) -> Tensor:
    activation, x = layer.activation, layer.linear1(x)
    relu = activation is F.relu or type(activation) is torch.nn.ReLU
    output: Tensor = layer.linear2(dropped(layer.dropout, x if relu else activation(x), relu=relu))
    return output


class _Layers(LayerKind):
    """Torch's encoder layers or its decoder layers. `attentions` names a layer's attention modules."""

    def __init__(self, stock: type[Module], attentions: tuple[str, ...], *forwards: Callable[..., Any]) -> None:
        self.stock, self.attentions, self.forwards = stock, attentions, (stock.forward, *forwards)

    def stack_obstacle(self, stack: Any) -> str | None:
        """The reason why `stack` must run padded, or None."""
        for index, layer in enumerate(stack.layers):
            name = f"layers.{index}"
            if type(layer).forward not in self.forwards or private.overrides_attention(layer):
                return f"{name} has other code than torch.nn.{self.stock.__name__}, which may read the padding"
            for path in self.attentions:
                if reason := attention_obstacle(attention := getattr(layer, path)):
                    return f"{name}.{path} {reason}"
                if bool(attention.batch_first) != _is_batch_first(stack) or attention.num_heads != _heads(stack):
                    return f"{name}.{path} differs from the first layer in batch_first or num_heads"
            if reason := self.layer_obstacle(name, layer, layer.self_attn.embed_dim):
                return reason
        if stack.norm is None:
            return None
        return _FinalNorm(_is_batch_first(stack)).layer_obstacle(
            "norm", stack.norm, stack.layers[0].self_attn.embed_dim
        )

    def knows(self, part: Module) -> bool:
        return super().knows(part) or isinstance(part, (self.stock, torch.nn.MultiheadAttention))

    def unfamiliar_functions(self, layer: Any) -> dict[str, Any]:
        if (block := private.overridden_feed_forward(layer)) is not None:
            return {block.__name__: getattr(block, "__func__", block)}
        is_known = isinstance(layer.activation, Module) or layer.activation in (F.relu, F.gelu, F.silu)
        return {} if is_known else {"activation": layer.activation}

    def padded(self, layer: Any, x: Tensor, kept: Tensor) -> Tensor:
        layer.activation_relu_or_gelu = 0  # This turns off torch's fast path, which would bypass the probed parts.
        batch_first = layer.self_attn.batch_first
        x = _in_layout(x, batch_first)
        if self.stock is torch.nn.TransformerEncoderLayer:
            return _in_layout(layer(x, None, ~kept), batch_first)
        return _in_layout(layer(x, x, None, None, ~kept, ~kept), batch_first)

    def unpadded(self, layer: Any, x: Tensor, rows: Rows) -> Tensor:
        self_attention = RowAttention(rows, rows)
        return _run_layer(
            layer, x, self_attention, x, None if self.stock is torch.nn.TransformerEncoderLayer else self_attention
        )


class _FinalNorm(LayerKind):
    """The norm that follows a stack's last layer. It is probed like a layer if it is unfamiliar."""

    def __init__(self, batch_first: bool) -> None:
        self.batch_first = batch_first

    def padded(self, layer: Any, x: Tensor, kept: Tensor) -> Tensor:
        return _in_layout(layer(_in_layout(x, self.batch_first)), self.batch_first)

    def unpadded(self, layer: Any, x: Tensor, rows: Rows) -> Tensor:
        output: Tensor = layer(x)
        return output


_ENCODER_LAYERS = _Layers(torch.nn.TransformerEncoderLayer, ("self_attn",), EncoderLayer.forward)
_DECODER_LAYERS = _Layers(torch.nn.TransformerDecoderLayer, ("self_attn", "multihead_attn"))

# Interpreting a call's masks. If a mask does not fit its input, the call runs padded, and that code raises the error.


def _is_batch_first(stack: Any) -> bool:
    return bool(stack.layers[0].self_attn.batch_first)


def _heads(stack: Any) -> int:
    return int(stack.layers[0].self_attn.num_heads)


def _in_layout(x: Tensor, batch_first: bool) -> Tensor:
    """Convert [B,T,...] to the stack's order of dimensions, or back. An unbatched mask is returned unchanged."""
    return x if batch_first or x.dim() == 1 else x.transpose(0, 1)


def _is_mask(mask: Any) -> bool:
    return isinstance(mask, Tensor) and (mask.dtype == torch.bool or mask.is_floating_point())


def _kept(stack: Any, x: Tensor, padding: Tensor | None) -> Tensor | None:
    """The positions that `padding` keeps, with the leading dimensions of `x`, or None if it is not a mask for `x`."""
    if padding is None or not _is_mask(padding) or x.is_nested or padding.dim() != x.dim() - 1:
        return None
    kept = _in_layout(~hidden_by(padding), _is_batch_first(stack))
    # The shapes are not compared while a graph is recorded, since that would fix them at the example's sizes.
    return kept if not can_gather(padding) or (kept.shape == x.shape[:-1] and kept.device == x.device) else None


def _rows(stack: Any, x: Tensor, kept: Tensor | None) -> Rows:
    batch_first = _is_batch_first(stack)
    kept = x.new_ones(x.shape[:2], dtype=torch.bool) if kept is None else kept
    return Rows(_in_layout(kept, batch_first), batch_first)


def _attention(
    stack: Any, queries: Rows, keys: Rows, mask: Tensor | None, padding: Tensor | None, is_causal: bool | None
) -> RowAttention | None:
    """Translate torch's attention mask, padding mask and `is_causal` for the rows. Return None if a shape is wrong."""
    (batch, length), heads = queries.kept.shape, _heads(stack)
    scores = length, keys.kept.shape[1]
    if len(keys.kept) != batch:
        return None
    if mask is not None:
        if not _is_mask(mask) or mask.shape not in (scores, (batch * heads, *scores)):
            return None
        is_causal = _hides_only_the_future(mask)  # When there is a mask, the caller's `is_causal` is only a hint.
        mask = mask if mask.dim() == 2 else mask.unflatten(0, (batch, heads))
        if is_causal:
            mask = None
        elif mask.dtype == torch.bool:
            mask = ~mask  # In the ops, True keeps a key.
    if padding is not None and (padding.requires_grad or not is_only_padding(padding)):
        # This padding mask also biases the kept keys, or needs a gradient, so it joins the attention mask.
        bias = padding[:, None, None]
        if mask is None:
            mask = bias
        else:
            mask = torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else mask + bias
    return RowAttention(queries, keys, mask, bool(is_causal))


def _hides_only_the_future(mask: Tensor) -> bool:
    if mask.dim() != 2 or mask.requires_grad:
        return False
    return mask.equal(additive(torch.ones_like(mask, dtype=torch.bool).triu_(1), mask.dtype))


def _norm_and_scatter(stack: Any, x: Tensor, rows: Rows) -> Tensor:
    return rows.scatter(x if stack.norm is None else stack.norm(x))


# The classes that replace torch's stacks.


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
        if kept is None or padding is None:
            return super().forward(src, mask, padding, is_causal)
        if can_gather(kept) and kept.all():
            # A padding mask that hides nothing is dropped, or torch's inference would take its slower nested path.
            masks_nothing = mask is None and not padding.requires_grad and not padding.any()
            return super().forward(src, mask, None if masks_nothing else padding, is_causal)
        if can_gather(kept) and src.dim() == 3 and _ENCODER_LAYERS.stack_obstacle(self) is None:
            rows = _rows(self, src, kept)
            if self_attention := _attention(self, rows, rows, mask, padding, is_causal):
                x = rows.gather(src)
                for layer in self.layers:
                    x = _run_layer(layer, x, self_attention)
                return _norm_and_scatter(self, x, rows)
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
        if has_bad_mask or all(can_gather(x) and x.all() for x in masks):
            return super().forward(tgt, memory, *rest)
        is_batched = tgt.dim() == memory.dim() == 3
        if all(map(can_gather, masks)) and is_batched and _DECODER_LAYERS.stack_obstacle(self) is None:
            rows, memory_rows = _rows(self, tgt, kept), _rows(self, memory, memory_kept)
            self_attention = _attention(self, rows, rows, tgt_mask, padding, tgt_is_causal)
            cross_attention = _attention(self, rows, memory_rows, memory_mask, memory_padding, memory_is_causal)
            if self_attention and cross_attention:
                x, memory = rows.gather(tgt), memory_rows.gather(memory)
                for layer in self.layers:
                    x = _run_layer(layer, x, self_attention, memory, cross_attention)
                return _norm_and_scatter(self, x, rows)
        memory = memory if memory_kept is None else with_finite_padding(memory, memory_kept)
        if kept is None:
            return super().forward(tgt, memory, *rest)
        return with_zero_padding(super().forward(with_finite_padding(tgt, kept), memory, *rest), kept)


class _Transformer(torch.nn.Transformer):
    """Makes the encoder compute its padded positions whenever the decoder can attend to them.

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
        if isinstance(self.encoder, _Encoder) and padding is not None and _may_read(padding, memory_padding):
            kept = _kept(self.encoder, src, padding)
            if kept is not None:
                # Moved into the attention mask, the padding still hides its keys, but its positions are computed.
                src_mask = _merged_mask(src_mask, padding, bool(src_is_causal), _heads(self.encoder), src.dtype)
                src, padding, src_is_causal = with_finite_padding(src, kept), None, False
        masks = src_mask, tgt_mask, memory_mask, padding, tgt_key_padding_mask, memory_padding
        return super().forward(src, tgt, *masks, src_is_causal, tgt_is_causal, memory_is_causal)


def _may_read(padding: Tensor, memory_padding: Tensor | None) -> bool:
    """Whether the decoder may attend to a position that the encoder treats as padding."""
    if memory_padding is padding or not _is_mask(padding):
        return False
    if not can_gather(padding):
        return True
    if memory_padding is None or not _is_mask(memory_padding) or memory_padding.shape != padding.shape:
        return bool(hidden_by(padding).any())
    return bool((hidden_by(padding) & ~hidden_by(memory_padding)).any())


def _merged_mask(mask: Tensor | None, padding: Tensor, is_causal: bool, heads: int, dtype: torch.dtype) -> Tensor:
    """One float attention mask [B*heads,T,T] that has the effect of `mask`, `padding` and `is_causal` together."""
    length = padding.shape[-1]
    merged = additive(padding, dtype).reshape(-1, 1, 1, length).expand(-1, heads, -1, -1).flatten(0, 1)
    if mask is None and is_causal:
        mask = padding.new_ones((length, length), dtype=torch.bool).triu(1)
    return merged.expand(-1, length, -1) if mask is None else merged + additive(mask, dtype)


class _Unpadded(StackAdapter):
    """The adapter for one of the three stacks. `layers` is None for `Transformer`, which has no layers of its own."""

    def __init__(self, stock: type[Module], ours: type[Module], layers: _Layers | None) -> None:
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
        return super().obstacle(module) or self.layers.stack_obstacle(module)

    def kept_positions(self, module: Any, args: Arguments, options: dict[str, Any]) -> Tensor | None:
        name = "src_key_padding_mask" if self.stock is torch.nn.TransformerEncoder else "tgt_key_padding_mask"
        names = list(inspect.signature(type(module).forward).parameters)
        if name not in names:  # The subclass takes *args, and passes them on.
            names = list(inspect.signature(self.stock.forward).parameters)
        padding = options.get(name, dict(zip(names[1:], args, strict=False)).get(name))
        if padding is None or not _is_mask(padding):
            return None
        return _in_layout(~hidden_by(padding), module.batch_first if self.layers is None else _is_batch_first(module))


ADAPTERS = (
    _Unpadded(torch.nn.TransformerEncoder, _Encoder, _ENCODER_LAYERS),
    _Unpadded(torch.nn.TransformerDecoder, _Decoder, _DECODER_LAYERS),
    _Unpadded(torch.nn.Transformer, _Transformer, None),
)
