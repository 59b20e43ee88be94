"""The replacement for torch's `TransformerEncoder`, and the adapters that swap it and its layers.

In inference, torch's encoder runs on a nested tensor of the kept positions, and writes zeros in the padding. This one
writes the same zeros. If its layers are wholly stock it skips the padding too, by gathering the kept rows.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fastmc import nn, private, tracing, user_code
from fastmc.adapters.adapter import Adapter, Arguments
from fastmc.adapters.probe.inputs import ProbeInputs
from fastmc.adapters.transformers import layers, torch_rows
from fastmc.adapters.transformers.layers import EncoderLayer
from fastmc.nn import torch_masks
from fastmc.unpadded import RowAttention, Rows


class Encoder(torch.nn.TransformerEncoder):
    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        padding = src_key_padding_mask
        if src.is_nested or user_code.replaced_code(self, torch.nn.TransformerEncoder):
            return super().forward(src, mask, padding, is_causal)
        if mask is None and padding is not None and _would_nest(self, src, padding):
            output = _run_with_zeros(self, src, padding, is_causal)
        else:
            output = _run_padded(self, src, mask, padding, is_causal)
        return output if self.norm is None else self.norm(output)


def _is_ours(layer: Any) -> bool:
    """Whether only our own code would see the masks of `layer`."""
    if not isinstance(layer, EncoderLayer) or type(layer).forward is not EncoderLayer.forward:
        return False
    return not user_code.is_hooked(layer) and layers.attention_code(layer) is None


def _run_padded(stack: Any, x: Tensor, mask: Tensor | None, padding: Tensor | None, is_causal: bool | None) -> Tensor:
    if mask is None and not is_causal and (output := layers.run_frozen(stack.layers, x, padding, False)) is not None:
        return output
    first = stack.layers[0]
    if all(map(_is_ours, stack.layers)):
        layers.warn_of_masks(first, x, mask, padding, is_causal)
        length = x.shape[int(x.dim() == 3 and first.self_attn.batch_first)]
        if torch_masks.is_mask(mask) and mask is not None and mask.shape[-2:] == (length, length) and mask.dim() == 2:
            mask, is_causal = torch_masks.simplified(stack, mask, is_causal)
        if mask is None and (output := layers.run_frozen(stack.layers, x, padding, is_causal)) is not None:
            return output
        for layer in stack.layers:
            x = layers.run(layer, x, mask, padding, bool(is_causal))
        return x
    # The user's code gets what torch would pass: float masks, and a flag that says whether the mask is causal.
    mask, padding = torch_masks.additive(mask, x.dtype), torch_masks.additive(padding, x.dtype)
    is_causal = private.causal_flag(mask, is_causal, x.shape[int(x.dim() == 3 and first.self_attn.batch_first)])
    for layer in stack.layers:
        x = layer(x, src_mask=mask, is_causal=is_causal, src_key_padding_mask=padding)
    return x


def _would_nest(stack: Any, x: Tensor, padding: Tensor) -> bool:
    """Whether stock torch, in the current modes, would write zeros in padding that is all on the right."""
    first = stack.layers[0]
    if first.training or not getattr(stack, "use_nested_tensor", False) or x.dim() != 3:
        return False
    if not torch.backends.mha.get_fastpath_enabled() or torch.is_autocast_enabled():
        return False
    if not torch_masks.is_mask(padding) or padding.dim() != 2:
        return False
    if tracing.exporter():
        return not torch.onnx.is_in_onnx_export()  # Torch cannot write nested tensors to ONNX.
    if getattr(stack, "mask_check", True) and torch.compiler.is_compiling():
        return False
    return not layers.needs_gradients(first, x)


def _run_with_zeros(stack: Any, x: Tensor, padding: Tensor, is_causal: bool | None) -> Tensor:
    """Run the layers, and write the zeros that torch's nested tensor would leave in the padding."""
    marked, is_checked = padding if padding.dtype == torch.bool else padding != 0, getattr(stack, "mask_check", True)
    is_readable = tracing.can_read_values(padding) and padding.shape == x.shape[:2]
    if is_readable and not marked.any():
        return _run_padded(stack, x, None, None, is_causal)
    is_on_the_right = (marked.long().cumsum(1) > 0).eq(marked).all()
    if is_readable:
        if not is_checked and not is_on_the_right:
            layers.warn_of_shortcut(stack.layers[0], "assumes with mask_check=False that all padding is on the right")
        can_skip = (not is_checked or is_on_the_right) and torch_masks.adds_no_bias(padding)
        if (
            can_skip
            and not is_causal
            and (output := layers.run_frozen(stack.layers, x, marked, False, True)) is not None
        ):
            return output
        if can_skip and _is_wholly_stock(stack):
            layers.warn_of_masks(stack.layers[0], x, None, None, is_causal)
            rows = Rows(~marked)
            attention, x = RowAttention(rows, rows, None, bool(is_causal)), rows.gather(x)
            for layer in stack.layers:
                x = torch_rows.run_layer(layer, x, attention)
            return rows.scatter(x)
    output, zeroed = _run_padded(stack, x, None, padding, is_causal), torch_masks.is_negligible(padding)
    zeroed = (zeroed & is_on_the_right if is_checked else zeroed).unsqueeze(2)
    return _zeroed_in_inference(output, zeroed) if tracing.exporter() else output.masked_fill(zeroed, 0)


@torch.jit.script_if_tracing  # type: ignore[untyped-decorator]
def _zeroed_in_inference(x: Tensor, zeroed: Tensor) -> Tensor:
    """A trace keeps this branch, so it follows the gradient mode in which it is run."""
    return x if x.requires_grad else x.masked_fill(zeroed, 0.0)


def _is_wholly_stock(stack: Any) -> bool:
    return all(
        _is_ours(layer)
        and layers.feed_forward_code(layer) is None
        and torch_rows.has_plain_attention(stack, layer.self_attn)
        for layer in stack.layers
    )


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
    """Swaps a layer with a swapped attention module anywhere inside it, or an encoder with such a layer.

    These swaps change no arithmetic themselves, so they need no probe. The attention modules inside have had one.
    """

    def recognises(self, module: Any) -> bool:
        if not isinstance(module, self.stock):
            return False
        if isinstance(module, torch.nn.TransformerEncoder):
            return any(isinstance(layer, EncoderLayer) for layer in getattr(module, "layers", ()))
        attention = getattr(module, "self_attn", None)
        return isinstance(attention, Module) and any(isinstance(x, nn.MultiheadAttention) for x in attention.modules())


ADAPTERS = (
    _AroundFusedAttention("torch.nn.TransformerEncoderLayer", torch.nn.TransformerEncoderLayer, EncoderLayer),
    _AroundFusedAttention("torch.nn.TransformerEncoder", torch.nn.TransformerEncoder, Encoder),
)
