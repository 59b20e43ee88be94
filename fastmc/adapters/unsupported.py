"""What the report says about the modules that a user may expect `patch` to swap, but that it has no adapter for."""

import torch
from torch.nn import Module

from fastmc.adapters.adapter import adapter_of
from fastmc.adapters.transformers import unpadded_bert

NOTHING_FOUND = (
    "it has no recurrent or attention module that fastmc knows. Attention or a loop that is written inline needs an "
    "edit: see fastmc.scan, fastmc.masked_attention and fastmc.nn"
)
_SWAPPABLE = ("GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNCell", "MultiheadAttention")


def missing_kernel(module: Module) -> str | None:
    """The reason why there is no kernel for `module`, or None if it is not a recurrent or attention layer."""
    if isinstance(module, torch.jit.ScriptModule) and getattr(module, "original_name", None) in _SWAPPABLE:
        return "it is compiled by TorchScript, which cannot call fastmc: patch the model that it was made from"
    if any(cls.__module__.startswith("torch.ao.nn.") and cls.__name__ in _SWAPPABLE for cls in type(module).__mro__):
        return (
            "it is quantised by torch, and fastmc reads float weights: patch or freeze the model that it was made from"
        )
    return "a loop over this cell can become fastmc.scan" if isinstance(module, torch.nn.RNNCellBase) else None


def advice(module: Module, explained: set[int]) -> str | None:
    """A note for a model from transformers. `explained` holds the ids of the modules that the report already covers."""
    if not any(cls.__name__ == "PreTrainedModel" for cls in type(module).__mro__):
        return None
    if hasattr(module, "qa_outputs") and any(adapter_of(x) in unpadded_bert.ADAPTERS for x in module.modules()):
        return (
            "its loss and its logits cover the padding, which now holds zeros, so that loss changes: "
            "mask the padding in the logits before a loss or an argmax, or leave skip_padding off"
        )
    if getattr(module, "base_model", module) is module and explained.isdisjoint(map(id, module.modules())):
        return (
            f"fastmc does not know the layers of {type(module).__name__}. From transformers it swaps only encoders "
            "like BERT. To fuse the attention, call fastmc.masked_attention in place of scaled_dot_product_attention"
        )
    return None
