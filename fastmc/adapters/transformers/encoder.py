"""Replacements for torch's `TransformerEncoderLayer` and `TransformerEncoder`, which make them obey every mask.

In inference, torch bypasses their attention modules through a fast path that ignores `is_causal`, and that treats any
nonzero entry of a float mask as hiding its position. These subclasses see the caller's own masks, before torch converts
them, and they use the fast path only for the calls that it gets right.
"""

from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module

from fastmc import nn, private, tracing
from fastmc.adapters.adapter import Adapter, Arguments, is_hooked
from fastmc.adapters.probe.inputs import ProbeInputs

_HIDING_THRESHOLD = -1e4  # An entry of a float mask at or below this gives its key no weight, in any dtype.


_Mask = TypeVar("_Mask", Tensor, Tensor | None)


def hidden_by(mask: Tensor) -> Tensor:
    """Where a mask hides a key. It follows torch's convention: True hides, and floats are added to the scores."""
    return mask if mask.dtype == torch.bool else mask <= _HIDING_THRESHOLD


def is_only_padding(mask: Tensor) -> bool:
    """Whether every entry of a key mask either hides its key or is zero, so that the mask adds no bias.

    This synchronises a GPU, but so does torch's own check of the mask.
    """
    if not mask.is_floating_point():
        return True
    return not torch.compiler.is_compiling() and bool(((mask == 0) | hidden_by(mask)).all())


def additive(mask: _Mask, dtype: torch.dtype) -> _Mask:
    """The mask as floats to add to the scores, which is the form that torch passes to subclasses and hooks."""
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, -torch.inf)


def _takes_bool_masks(attention: Module) -> bool:
    """Whether only our own code sees the masks. A user's code expects torch's float masks, and may add to them."""
    return type(attention).forward is nn.MultiheadAttention.forward and not is_hooked(attention)


class EncoderLayer(torch.nn.TransformerEncoderLayer):
    """An encoder layer that takes torch's fast path only if there is no mask and no `is_causal`."""

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        if src_mask is None and src_key_padding_mask is None and not is_causal and not tracing.exporter():
            return super().forward(src)
        if src.is_nested:
            raise ValueError("TransformerEncoderLayer: a nested input takes no mask and no is_causal: pad it first")
        if private.overrides_attention(self) or not _takes_bool_masks(self.self_attn):
            src_mask, src_key_padding_mask = (additive(x, src.dtype) for x in (src_mask, src_key_padding_mask))
        attend, feed_forward = private.encoder_blocks(self)
        if self.norm_first:
            src = src + attend(self.norm1(src), src_mask, src_key_padding_mask, is_causal=is_causal)
            return src + feed_forward(self.norm2(src))
        src = self.norm1(src + attend(src, src_mask, src_key_padding_mask, is_causal=is_causal))
        output: Tensor = self.norm2(src + feed_forward(src))
        return output


class Encoder(torch.nn.TransformerEncoder):
    """An encoder that takes torch's nested-tensor path only if padding is its only mask."""

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        padding = src_key_padding_mask
        zeroes_padding = mask is None and padding is not None and self._drops_padding(src)
        # Torch's own code runs the stack on a nested tensor, which is correct if the only mask is plain padding.
        if zeroes_padding and not is_causal and padding is not None and is_only_padding(padding):
            return super().forward(src, None, padding, False)
        # A user's code in a layer must get the float masks that torch would pass.
        if not all(type(layer).forward is EncoderLayer.forward for layer in self.layers):
            if not zeroes_padding and not tracing.exporter():
                return super().forward(src, mask, padding, is_causal)
            mask, padding = additive(mask, src.dtype), additive(padding, src.dtype)
        elif any(is_hooked(layer) for layer in self.layers):
            mask, padding = additive(mask, src.dtype), additive(padding, src.dtype)
        output = src
        for layer in self.layers:
            output = layer(output, src_mask=mask, is_causal=bool(is_causal), src_key_padding_mask=padding)
        if zeroes_padding and padding is not None:
            output = output.masked_fill(hidden_by(padding).unsqueeze(2), 0)
        return output if self.norm is None else self.norm(output)

    def _drops_padding(self, src: Tensor) -> bool:
        """Whether stock torch, in the current modes, would skip the padding and write zeros there."""
        first: Any = self.layers[0]
        if tracing.exporter():
            return False
        if first.training or not getattr(self, "use_nested_tensor", False) or src.is_nested or src.dim() != 3:
            return False
        if not torch.backends.mha.get_fastpath_enabled() or torch.is_autocast_enabled():
            return False
        if getattr(self, "mask_check", True) and torch.compiler.is_compiling():
            return False
        return not torch.is_grad_enabled() or not any(x.requires_grad for x in (src, *first.parameters()))


class StackAdapter(Adapter):
    """Swaps one of torch's Transformer classes, `stock`, for our subclass of it, `ours`."""

    is_probed = False

    def __init__(self, name: str, stock: type[Module], ours: type[Module]) -> None:
        self.name, self.stock, self.ours = name, stock, ours

    def obstacle(self, module: Any) -> str | None:
        return None if private.ENCODER_HAS_BLOCKS else "this version of torch has renamed the layer's blocks"

    def subclass_parts(self, original: type[Module]) -> tuple[tuple[type, ...], dict[str, Any]]:
        # A user's subclass comes first in the bases, so that its `super().forward` reaches our class.
        return (self.ours,) if original is self.stock else (original, self.ours), {}

    def probe_calls(self, module: Any, probe: ProbeInputs) -> Iterator[Arguments]:
        return iter(())


class _AroundFusedAttention(StackAdapter):
    """Swaps a layer whose attention has been swapped, or an encoder with such a layer.

    These swaps change no arithmetic themselves, so they need no probe. The attention modules inside have had one.
    """

    def recognises(self, module: Any) -> bool:
        if not isinstance(module, self.stock):
            return False
        if isinstance(module, torch.nn.TransformerEncoder):
            return any(isinstance(layer, EncoderLayer) for layer in getattr(module, "layers", ()))
        return isinstance(getattr(module, "self_attn", None), nn.MultiheadAttention)


ADAPTERS = (
    _AroundFusedAttention("torch.nn.TransformerEncoderLayer", torch.nn.TransformerEncoderLayer, EncoderLayer),
    _AroundFusedAttention("torch.nn.TransformerEncoder", torch.nn.TransformerEncoder, Encoder),
)
