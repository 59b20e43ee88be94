"""Torch's `TransformerEncoderLayer` and `TransformerEncoder`.

In inference, torch goes around their attention modules by a path that ignores `is_causal` and takes any nonzero
entry of a float mask for a hidden position. These classes see the caller's own masks, and leave to that path only
the calls that it gets right.
"""

from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module

from fastmc import nn, private, tracing
from fastmc.adapters.adapter import Adapter, Arguments, is_hooked
from fastmc.adapters.samples import Samples

_HIDES = -1e4  # a float mask's entry at or below this leaves a key no weight, in any dtype


_Mask = TypeVar("_Mask", Tensor, Tensor | None)


def hidden_by(mask: Tensor) -> Tensor:
    """Where a bool or float mask in torch's polarity hides a key."""
    return mask if mask.dtype == torch.bool else mask <= _HIDES


def is_only_padding(mask: Tensor) -> bool:
    """Whether a key's entry either hides it or does nothing. Torch's own check of this mask waits for a GPU too."""
    if not mask.is_floating_point():
        return True
    return not torch.compiler.is_compiling() and bool(((mask == 0) | hidden_by(mask)).all())


def additive(mask: _Mask, dtype: torch.dtype) -> _Mask:
    """A mask as floats to add to the scores, which is how torch hands it to code that a subclass has replaced."""
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, -torch.inf)


def _takes_bool_masks(attention: Module) -> bool:
    """Whether only our own code sees the masks. A user's code expects torch's float masks, and may add to them."""
    return type(attention).forward is nn.MultiheadAttention.forward and not is_hooked(attention)


class EncoderLayer(torch.nn.TransformerEncoderLayer):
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
    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        padding = src_key_padding_mask
        may_nest = mask is None and padding is not None and self._drops_padding(src)
        # Torch's own code runs the stack on the kept rows alone, which is right if padding is all that there is.
        if may_nest and not is_causal and padding is not None and is_only_padding(padding):
            return super().forward(src, None, padding, False)
        if not all(type(layer).forward is EncoderLayer.forward for layer in self.layers):
            if not may_nest and not tracing.exporter():
                return super().forward(src, mask, padding, is_causal)
            mask, padding = additive(mask, src.dtype), additive(padding, src.dtype)
        elif any(is_hooked(layer) for layer in self.layers):
            mask, padding = additive(mask, src.dtype), additive(padding, src.dtype)
        output = src
        for layer in self.layers:
            output = layer(output, src_mask=mask, is_causal=bool(is_causal), src_key_padding_mask=padding)
        if may_nest and padding is not None:
            output = output.masked_fill(hidden_by(padding).unsqueeze(2), 0)
        return output if self.norm is None else self.norm(output)

    def _drops_padding(self, src: Tensor) -> bool:
        """Whether this is the kind of inference in which torch skips the padding, and writes zeros there."""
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
    """A swap of one of torch's Transformer classes for `ours`, a subclass that computes what torch's source says."""

    is_probed = False

    def __init__(self, name: str, stock: type[Module], ours: type[Module]) -> None:
        self.name, self.stock, self.ours = name, stock, ours

    def obstacle(self, module: Any) -> str | None:
        return None if private.ENCODER_HAS_BLOCKS else "this version of torch has renamed the layer's blocks"

    def subclass_parts(self, original: type[Module]) -> tuple[tuple[type, ...], dict[str, Any]]:
        # Ours comes after a subclass, so that its `super().forward` reaches ours.
        return (self.ours,) if original is self.stock else (original, self.ours), {}

    def probe_calls(self, module: Any, samples: Samples) -> Iterator[Arguments]:
        return iter(())


class _AroundFusedAttention(StackAdapter):
    """These swaps change no arithmetic of their own, so they need no probe. Their attention modules had one."""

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
