"""The classes that `patch` puts in front of torch's recurrent modules, cells and `MultiheadAttention`.

They are `fastmc.nn`'s modules with two differences. Their outputs have torch's strides. And they run torch's own
`forward` whenever the user has replaced any of the code that it would run.
"""

from collections.abc import Callable
from functools import wraps
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fastmc import nn, private, user_code
from fastmc.nn import shortcuts, torch_masks


def _recurrent_forward(stock: type[Module], fused: type[Module], as_result: Callable[[Any], Any]) -> Any:
    """`as_result` arranges the op's tuple of outputs as the module returns them."""

    @wraps(fused.forward)
    def forward(module: Module, /, input: Any, hx: Any = None, **options: Any) -> Any:
        if not options and (outputs := shortcuts.take(module, input, hx)):
            return as_result(outputs)
        # Torch's `forward` has no `mask` or `reset`, so there is nothing for such a call to fall back on.
        is_torchs_call = "mask" not in options and "reset" not in options
        if is_torchs_call and user_code.replaced_code(module, stock, private.RNN_WEIGHT_METHODS):
            return stock.forward(module, input, hx, **options)
        return fused.forward(module, input, hx, **options)

    return forward


class GRU(nn.GRU):
    _stands_in_for_torch = True
    forward = _recurrent_forward(torch.nn.GRU, nn.GRU, tuple)


class LSTM(nn.LSTM):
    _stands_in_for_torch = True
    forward = _recurrent_forward(torch.nn.LSTM, nn.LSTM, lambda outputs: (outputs[0], outputs[1:]))


class RNN(nn.RNN):
    _stands_in_for_torch = True
    forward = _recurrent_forward(torch.nn.RNN, nn.RNN, tuple)


class GRUCell(nn.GRUCell):
    forward = _recurrent_forward(torch.nn.GRUCell, nn.GRUCell, itemgetter(0))


class LSTMCell(nn.LSTMCell):
    forward = _recurrent_forward(torch.nn.LSTMCell, nn.LSTMCell, tuple)


class RNNCell(nn.RNNCell):
    forward = _recurrent_forward(torch.nn.RNNCell, nn.RNNCell, itemgetter(0))


class MultiheadAttention(nn.MultiheadAttention):
    _stands_in_for_torch = True

    @wraps(nn.MultiheadAttention.forward)
    def forward(self, *args: Any, **options: Any) -> Any:
        if options.get("cache") is None and user_code.replaced_code(self, torch.nn.MultiheadAttention):
            return _torch_attention(self, *args, **options)
        return nn.MultiheadAttention.forward(self, *args, **options)


def _torch_attention(
    module: MultiheadAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    """Call torch's `forward` in a way that keeps it off its inference shortcut, and that makes it obey both masks."""
    options.pop("cache", None)
    if is_causal and not query.is_nested:
        axis = int(module.batch_first and query.dim() == 3)
        is_causal = torch_masks.simplified(module, attn_mask, True)[0] is None
        attn_mask = torch_masks.with_future_hidden(attn_mask, query.shape[axis], key.shape[axis], query.device)
    is_trained = module.training or (torch.is_grad_enabled() and query.requires_grad)
    if query is key and not is_trained and not query.is_nested:
        query = query.view_as(query)  # The shortcut needs the query and the key to be one object.
    return torch.nn.MultiheadAttention.forward(
        module, query, key, value, key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal, **options
    )
