"""The replacement for torch's `TransformerEncoderLayer`, which gives the same result with and without gradients.

In inference, torch's layer takes a *shortcut*: it reads the weights of its parts and calls none of them. That ignores
`is_causal`, treats any nonzero entry of a float mask as hiding its key, and skips the user's code. This layer never
takes it, and warns where it would have given another result.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Dropout, LayerNorm, Linear
from torch.nn.utils.parametrize import is_parametrized

from fastmc import nn, notices, private, tracing, user_code
from fastmc.nn import memo, torch_masks
from fastmc.ops.encoder_layer import encoder_layer
from fastmc.runtime.arguments import autocast_dtype
from fastmc.weights import FrozenWeight

_STOCK = torch.nn.TransformerEncoderLayer
_PARTS = {"linear1": Linear, "linear2": Linear, "norm1": LayerNorm, "norm2": LayerNorm}
_PARTS |= dict.fromkeys(["dropout", "dropout1", "dropout2"], Dropout)
_WEIGHT_AND_BIAS = ("weight", "bias")


class EncoderLayer(torch.nn.TransformerEncoderLayer):
    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        masks = src_mask, src_key_padding_mask
        if src.is_nested and (src_mask is not None or src_key_padding_mask is not None):
            raise ValueError("TransformerEncoderLayer: a nested input takes no mask: pad it first")
        warn_of_masks(self, src, *masks, is_causal)
        if src_mask is None and (output := run_frozen([self], src, src_key_padding_mask, is_causal)) is not None:
            return output
        if (reason := attention_code(self)) is None:
            return run(self, src, *masks, is_causal)
        _warn_of_code(self, src, reason)
        masks = torch_masks.additive(src_mask, src.dtype), torch_masks.additive(src_key_padding_mask, src.dtype)
        if user_code.replaced_code(self, _STOCK, private.LAYER_BLOCKS):
            return super().forward(src, *masks, is_causal)
        return _run_blocks(self, src, *masks, is_causal)


def attention_code(layer: Any) -> str | None:
    """Name the user's code that would see the layer's masks. Such code expects torch's floats, and may add to them."""
    if reason := user_code.replaced_code(layer, _STOCK, private.FEED_FORWARD_BLOCK):
        return reason
    attention = private.children(layer)["self_attn"]
    if not isinstance(attention, nn.MultiheadAttention):
        return f"self_attn is a {type(attention).__name__}"
    reason = user_code.skipped_code(attention, torch.nn.MultiheadAttention)
    return reason and f"self_attn: {reason}"


def feed_forward_code(layer: Any) -> str | None:
    """Name whatever makes the rest of the layer more than two linear layers, two norms and a ReLU or a GELU."""
    parts = private.children(layer)
    for name, stock in _PARTS.items():
        if reason := user_code.skipped_code(parts[name], stock):
            return f"{name}: {reason}"
        if stock is Dropout and parts[name].training and parts[name].p:
            return f"{name} is in training mode"
    if _activation(layer) != {1: "relu", 2: "gelu"}.get(layer.activation_relu_or_gelu):
        return "its activation is not the one that it was constructed with"
    return user_code.replaced_code(layer, _STOCK)


def _activation(layer: Any) -> str:
    """ "relu" or "gelu" if the layer's activation is exactly that, and otherwise an empty string."""
    activation = layer.activation
    if user_code.is_relu(activation):
        return "relu"
    is_module = type(activation) is torch.nn.GELU and activation.approximate == "none"
    is_gelu = not user_code.skipped_code(activation, torch.nn.GELU) if is_module else False
    return "gelu" if is_gelu or user_code.is_stock_function(activation, "gelu") else ""


def run(layer: Any, x: Tensor, mask: Tensor | None, padding: Tensor | None, is_causal: bool) -> Tensor:
    """Run a layer that has no `attention_code`, so that the masks may have any form."""
    if not layer.training and not torch.compiler.is_compiling() and not private.is_intercepted() and not x.is_nested:
        if (reason := feed_forward_code(layer)) is None:
            return _run_functions(layer, x, mask, padding, is_causal)
        _warn_of_code(layer, x, reason)
    return _run_blocks(layer, x, mask, padding, is_causal)


def _run_blocks(layer: Any, x: Tensor, mask: Tensor | None, padding: Tensor | None, is_causal: bool) -> Tensor:
    """Do what torch's layer does with gradients on."""
    attend, feed_forward = private.encoder_blocks(layer)
    if layer.norm_first:
        x = x + attend(layer.norm1(x), mask, padding, is_causal=is_causal)
        return x + feed_forward(layer.norm2(x))
    x = layer.norm1(x + attend(x, mask, padding, is_causal=is_causal))
    output: Tensor = layer.norm2(x + feed_forward(x))
    return output


def _run_functions(layer: Any, x: Tensor, mask: Tensor | None, padding: Tensor | None, is_causal: bool) -> Tensor:
    """Do the same for a wholly stock layer, without the time that eight calls of modules would take."""
    parts, is_norm_first = private.children(layer), layer.norm_first

    def norm(name: str, x: Tensor) -> Tensor:
        part = parts[name]
        weight, bias = private.read_attributes(part, _WEIGHT_AND_BIAS)
        return F.layer_norm(x, part.normalized_shape, weight, bias, part.eps)

    def linear(name: str, x: Tensor) -> Tensor:
        return F.linear(x, *private.read_attributes(parts[name], _WEIGHT_AND_BIAS))

    query = norm("norm1", x) if is_norm_first else x
    attend = nn.MultiheadAttention.forward
    x = x + attend(parts["self_attn"], query, query, query, padding, False, mask, is_causal=is_causal)[0]
    x = x if is_norm_first else norm("norm1", x)
    hidden = linear("linear1", norm("norm2", x) if is_norm_first else x)
    x = x + linear("linear2", hidden.relu_() if layer.activation_relu_or_gelu == 1 else F.gelu(hidden))
    return x if is_norm_first else norm("norm2", x)


def run_frozen(
    layers: Any, x: Tensor, padding: Tensor | None, is_causal: bool | None, skips_padding: bool = False
) -> Tensor | None:
    """Run each layer as one op, or return None unless all are frozen and wholly stock, and the op takes the call."""
    if torch.compiler.is_compiling() or not all(map(memo.has_memo, layers)) or private.is_intercepted():
        return None
    if type(x) is not Tensor or x.is_nested or x.dim() != 3 or not x.is_contiguous() or autocast_dtype(x):
        return None
    if padding is not None and not (isinstance(padding, Tensor) and padding.dtype == torch.bool):
        return None
    own: list[Any] = [memo.recall(layer) or _own_arguments(layer) for layer in layers]
    if not all(own):
        return None
    for arguments in own:
        [x] = encoder_layer(x, padding, bool(is_causal), skips_padding, *arguments)
    return x


def _own_arguments(layer: Any) -> tuple[Any, ...] | None:
    """The arguments of `encoder_layer` that come from the layer, if that op can stand for it."""
    if type(layer).forward is not EncoderLayer.forward or user_code.is_hooked(layer) or layer.training:
        return None
    if attention_code(layer) or feed_forward_code(layer) or type(layer.linear1.weight) is not FrozenWeight:
        return None
    attention, norms = layer.self_attn, (layer.norm1, layer.norm2)
    if (
        attention.bias_k is not None
        or attention.add_zero_attn
        or attention.in_proj_weight is None
        or attention.training
    ):
        return None
    parts = attention.out_proj, layer.linear1, layer.linear2, *norms
    if any(map(is_parametrized, (attention, *parts))) or any(x.weight is None or x.weight.dim() > 1 for x in norms):
        return None
    weights = attention.in_proj_weight, attention.in_proj_bias, *(x for part in parts for x in (part.weight, part.bias))
    options = attention.num_heads, attention.batch_first, layer.norm_first, layer.activation_relu_or_gelu == 2
    memo.remember(layer, arguments := (weights, *options, layer.norm1.eps, layer.norm2.eps))
    return arguments


# Warning of the results that differ from those of torch's shortcut.


def needs_gradients(layer: Any, x: Tensor) -> bool:
    return torch.is_grad_enabled() and (x.requires_grad or any(p.requires_grad for p in layer.parameters()))


def _would_take_the_shortcut(layer: Any, x: Tensor) -> bool:
    if layer.training or torch.compiler.is_compiling() or x.dim() != 3 or needs_gradients(layer, x):
        return False
    if (
        not torch.backends.mha.get_fastpath_enabled()
        or torch.is_autocast_enabled()
        or not layer.activation_relu_or_gelu
    ):
        return False
    attention = layer.self_attn
    if not isinstance(attention, torch.nn.MultiheadAttention):
        return False
    if not attention.batch_first or attention.num_heads % 2 or attention.in_proj_bias is None:
        return False
    return not any(map(user_code.has_forward_hooks, private.all_modules(layer)))


def warn_of_shortcut(layer: Any, difference: str) -> None:
    notices.warn_once(
        layer,
        f"without gradients, torch's own encoder {difference}. "
        "The patched one does not, and gives the result that torch gives with gradients on.",
    )


def _warn_of_code(layer: Any, x: Tensor, reason: str) -> None:
    if _would_take_the_shortcut(layer, x):
        warn_of_shortcut(layer, f"skips a change to its layers ({reason})")


def warn_of_parts(layer: Any, x: Tensor) -> None:
    if _would_take_the_shortcut(layer, x) and (reason := feed_forward_code(layer)):
        _warn_of_code(layer, x, reason)


def warn_of_masks(layer: Any, x: Tensor, mask: Tensor | None, padding: Tensor | None, is_causal: bool | None) -> None:
    if layer.training:
        return
    if is_causal and mask is None and _would_take_the_shortcut(layer, x):
        warn_of_shortcut(layer, "ignores is_causal")
    for floats in (mask, padding):
        if not isinstance(floats, Tensor) or not floats.is_floating_point() or not tracing.can_read_values(floats):
            continue
        # Reading a mask waits for a GPU, so there only a model's first one is read.
        is_read = _would_take_the_shortcut(layer, x) and (floats.is_cpu or notices.is_first(layer, "float mask"))
        if is_read and not ((floats == 0) | torch_masks.is_negligible(floats)).all():
            warn_of_shortcut(layer, "treats each nonzero entry of a float mask as hiding its position")
