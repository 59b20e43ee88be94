"""Running torch's encoder and decoder layers on gathered rows, and checking that a stack of them allows that."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, TransformerDecoderLayer, TransformerEncoderLayer

from fastmc import private, user_code
from fastmc.adapters.transformers.rowwise import LayerKind
from fastmc.unpadded import RowAttention, Rows, attention_obstacle, dropped, multihead


def run_layer(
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
    norm, dropout = layer.norm2, layer.dropout2
    if cross_attention is not None:
        x = sublayer(x, norm, partial(multihead, layer.multihead_attn, cross_attention, memory=memory), dropout)
        norm, dropout = layer.norm3, layer.dropout3
    if (block := _own_feed_forward(layer)) is not None:
        return sublayer(x, norm, block, None)
    return sublayer(x, norm, partial(_feed_forward, layer), dropout)


def _own_feed_forward(layer: Any) -> Callable[[Tensor], Tensor] | None:
    """The layer's feed-forward block if it is the user's. The rest of the layer's code is known to be stock."""
    stock = TransformerEncoderLayer if isinstance(layer, TransformerEncoderLayer) else TransformerDecoderLayer
    return private.feed_forward_block(layer) if user_code.replaced_code(layer, stock) else None


def _feed_forward(layer: Any, x: Tensor) -> Tensor:
    activation, x = layer.activation, layer.linear1(x)
    relu = user_code.is_relu(activation)
    output: Tensor = layer.linear2(dropped(layer.dropout, x if relu else activation(x), relu=relu))
    return output


def is_batch_first(stack: Any) -> bool:
    return bool(stack.layers[0].self_attn.batch_first)


def heads(stack: Any) -> int:
    return int(stack.layers[0].self_attn.num_heads)


def in_layout(x: Tensor, batch_first: bool) -> Tensor:
    """Convert [B,T,...] to the stack's order of dimensions, or back. An unbatched mask is returned unchanged."""
    return x if batch_first or x.dim() == 1 else x.transpose(0, 1)


def has_plain_attention(stack: Any, attention: Any) -> bool:
    """Whether `attention` has no extra keys, and the layout and the heads of the stack's first."""
    is_like_the_first = bool(attention.batch_first) == is_batch_first(stack) and attention.num_heads == heads(stack)
    return is_like_the_first and attention.bias_k is None and not attention.add_zero_attn


class Layers(LayerKind):
    """Torch's encoder layers or its decoder layers. `attentions` names a layer's attention modules."""

    def __init__(self, stock: type[Module], *attentions: str) -> None:
        self.stock, self.attentions = stock, attentions

    def stack_obstacle(self, stack: Any) -> str | None:
        """The reason why `stack` must run padded, or None."""
        for index, layer in enumerate(stack.layers):
            name = f"layers.{index}"
            if reason := user_code.other_code(layer, self.stock, private.FEED_FORWARD_BLOCK):
                return (
                    f"{name} has other code than torch.nn.{self.stock.__name__}, which may read the padding: {reason}"
                )
            attentions = [getattr(layer, path) for path in self.attentions]
            for path, attention in zip(self.attentions, attentions, strict=True):
                if reason := attention_obstacle(attention):
                    return f"{name}.{path} {reason}"
                if not has_plain_attention(stack, attention):
                    return f"{name}.{path} differs from the first layer in batch_first or num_heads"
            if reason := self.layer_obstacle(name, layer, attentions[0].embed_dim, [layer, *attentions]):
                return reason
        if stack.norm is None:
            return None
        return _FinalNorm(is_batch_first(stack)).layer_obstacle("norm", stack.norm, stack.layers[0].self_attn.embed_dim)

    def unfamiliar_functions(self, layer: Any) -> dict[str, Any]:
        if (block := _own_feed_forward(layer)) is not None:
            return {private.FEED_FORWARD_BLOCK[0]: getattr(block, "__func__", block)}
        activation = layer.activation
        is_known = isinstance(activation, Module) or user_code.is_stock_function(activation, "relu", "gelu", "silu")
        return {} if is_known else {"activation": activation}

    def padded(self, layer: Any, x: Tensor, kept: Tensor) -> Tensor:
        layer.activation_relu_or_gelu = 0  # Torch then does not look for weights on parts that may have none.
        batch_first = layer.self_attn.batch_first
        x = in_layout(x, batch_first)
        if self.stock is TransformerEncoderLayer:
            return in_layout(layer(x, None, ~kept), batch_first)
        return in_layout(layer(x, x, None, None, ~kept, ~kept), batch_first)

    def unpadded(self, layer: Any, x: Tensor, rows: Rows) -> Tensor:
        attention = RowAttention(rows, rows)
        return run_layer(layer, x, attention, x, None if self.stock is TransformerEncoderLayer else attention)


class _FinalNorm(LayerKind):
    """The norm that follows a stack's last layer. It is probed like a layer if it is unfamiliar."""

    def __init__(self, batch_first: bool) -> None:
        self.batch_first = batch_first

    def padded(self, layer: Any, x: Tensor, kept: Tensor) -> Tensor:
        return in_layout(layer(in_layout(x, self.batch_first)), self.batch_first)

    def unpadded(self, layer: Any, x: Tensor, rows: Rows) -> Tensor:
        output: Tensor = layer(x)
        return output


ENCODER_LAYERS = Layers(torch.nn.TransformerEncoderLayer, "self_attn")
DECODER_LAYERS = Layers(torch.nn.TransformerDecoderLayer, "self_attn", "multihead_attn")
