"""Adapters that swap torch's recurrent modules, cells and attention, and their subclasses, for our stand-ins."""

import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module

from fastmc import nn, private, user_code
from fastmc.adapters.adapter import Adapter, Arguments
from fastmc.adapters.families import stand_ins
from fastmc.adapters.probe.inputs import BATCH, ProbeInputs


@dataclass
class _TorchModule(Adapter):
    name: str
    stock: type[Module]
    fused: type[Module]
    stand_in: type[Module]

    def recognises(self, module: Any) -> bool:
        return isinstance(module, (self.stock, self.fused))

    def obstacle(self, module: Any) -> str | None:
        cls = type(module)
        subclasses = cls.__mro__[: cls.__mro__.index(self.stock)]
        if not all(_calls_super_forward(x) for x in subclasses if "forward" in vars(x)):
            return f"{cls.__name__} overrides the forward of {self.name}, and does not call super().forward"
        added = {name for name in set(dir(self.fused)) - set(dir(self.stock)) if not name.startswith("__")}
        if taken := added.intersection(dir(module)):
            return f"it has its own {', '.join(sorted(taken))}, a name that the fused version needs"
        return None

    def note(self, module: Any) -> str | None:
        reason = user_code.replaced_code(module, self.stock, private.RNN_WEIGHT_METHODS)
        return reason and f"it runs torch's own code for as long as {reason}"

    def is_wrapper(self, module: Any) -> bool:
        return type(module).forward is not self.stock.forward

    def wrapped_forwards(self, module: Any) -> tuple[Callable[..., Any], Callable[..., Any]] | None:
        return (self.stock.forward, self.stand_in.forward) if self.is_wrapper(module) else None

    def subclass_parts(self, original: type[Module]) -> tuple[tuple[type, ...], dict[str, Any]]:
        # Torch's class stays a base, because models branch on `isinstance(self.rnn, nn.LSTM)`.
        bases, attributes = (self.stand_in, self.stock), {"__init__": self.stock.__init__}
        if original is self.stock:
            return bases, attributes
        # This puts our class just before torch's in the method resolution order, so `super().forward` reaches ours.
        return (original, type(self.stock.__name__, bases, attributes)), {}

    def prepare_probe(self, copy: Any) -> None:
        copy.dropout = 0.0  # The two versions would draw different dropout masks.


def _calls_super_forward(cls: type) -> bool:
    """Whether some method of `cls` mentions both `super` and `forward`."""
    methods = [x for x in map(inspect.unwrap, vars(cls).values()) if inspect.isfunction(x)]
    return any({"super", "forward"} <= set(user_code.names_in(method.__code__)) for method in methods)


class _Recurrent(_TorchModule):
    def prepare_probe(self, copy: Any) -> None:
        super().prepare_probe(copy)
        # Weight dropout deletes a weight and sets it only just before each call, so the copy may lack some.
        sizes = copy.input_size, copy.hidden_size, copy.num_layers, copy.bias
        complete = torch.nn.RNNBase(
            copy.mode, *sizes, bidirectional=copy.bidirectional, proj_size=copy.proj_size, device="meta"
        )
        for name, weight in complete.named_parameters():
            if getattr(copy, name, None) is None:
                vars(copy)[name] = (torch.randn(weight.shape) / copy.hidden_size).to(next(copy.parameters()))
        private.relist_rnn_weights(copy)

    def probe_calls(self, module: Any, probe: ProbeInputs) -> Iterator[Arguments]:
        if probe.scale == 1:  # The long, large inputs are only for finding edits in third-party code.
            input = probe.sequences(module.input_size)
            shape = module.num_layers * (2 if module.bidirectional else 1), BATCH, module.hidden_size
            h0 = probe.states(*shape[:2], module.proj_size or module.hidden_size)
            yield (input,)
            yield probe.packed(input), (h0, probe.states(*shape)) if module.mode == "LSTM" else h0


class _Cell(_TorchModule):
    def probe_calls(self, module: Any, probe: ProbeInputs) -> Iterator[Arguments]:
        if probe.scale == 1:
            input, h0 = probe.values(BATCH, module.input_size), probe.states(BATCH, module.hidden_size)
            yield input, (h0, probe.states(*h0.shape)) if self.stock is torch.nn.LSTMCell else h0


class _Attention(_TorchModule):
    def prepare_probe(self, copy: Any) -> None:
        super().prepare_probe(copy)
        if copy.num_heads * copy.head_dim != copy.embed_dim:  # The copy has been made narrower.
            copy.num_heads = math.gcd(copy.embed_dim, 2)
            copy.head_dim = copy.embed_dim // copy.num_heads

    def probe_calls(self, module: Any, probe: ProbeInputs) -> Iterator[Arguments]:
        if probe.scale == 1:
            inputs = [probe.sequences(width) for width in (module.embed_dim, module.kdim, module.vdim)]
            inputs = inputs if module.batch_first else [x.transpose(0, 1) for x in inputs]
            padding, need_weights, attn_mask = ~probe.mask(probe.steps), True, probe.values(probe.steps, probe.steps)
            yield *inputs, padding, need_weights, attn_mask


ADAPTERS = (
    _Recurrent("torch.nn.GRU", torch.nn.GRU, nn.GRU, stand_ins.GRU),
    _Recurrent("torch.nn.LSTM", torch.nn.LSTM, nn.LSTM, stand_ins.LSTM),
    _Recurrent("torch.nn.RNN", torch.nn.RNN, nn.RNN, stand_ins.RNN),
    _Cell("torch.nn.GRUCell", torch.nn.GRUCell, nn.GRUCell, stand_ins.GRUCell),
    _Cell("torch.nn.LSTMCell", torch.nn.LSTMCell, nn.LSTMCell, stand_ins.LSTMCell),
    _Cell("torch.nn.RNNCell", torch.nn.RNNCell, nn.RNNCell, stand_ins.RNNCell),
    _Attention(
        "torch.nn.MultiheadAttention", torch.nn.MultiheadAttention, nn.MultiheadAttention, stand_ins.MultiheadAttention
    ),
)
