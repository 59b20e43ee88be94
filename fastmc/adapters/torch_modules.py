"""Torch's `GRU`, `LSTM` and `MultiheadAttention`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module

from fastmc import nn
from fastmc.adapters.adapter import Adapter, Arguments
from fastmc.adapters.samples import BATCH, Samples


@dataclass
class _TorchModule(Adapter):
    name: str
    stock: type[Module]
    fused: type[Module]

    def recognises(self, module: Any) -> bool:
        return isinstance(module, (self.stock, self.fused))

    def obstacle(self, module: Any) -> str | None:
        if type(module).forward is not self.stock.forward:
            return f"{type(module).__name__} overrides the forward of {self.name}"
        if getattr(module, "proj_size", 0):
            return "there is no fused kernel for proj_size"
        return None

    def subclass_parts(self, original: type[Module]) -> tuple[tuple[type, ...], dict[str, Any]]:
        # Torch's class stays a base, because models branch on `isinstance(self.rnn, nn.LSTM)`.
        return (self.fused, original), {"__init__": original.__init__}

    def prepare_probe(self, copy: Any) -> None:
        copy.dropout = 0.0  # the two draw different masks


class _Recurrent(_TorchModule):
    def probe_calls(self, module: Any, samples: Samples) -> Iterator[Arguments]:
        if samples.scale == 1:
            input = samples.sequences(module.input_size)
            shape = module.num_layers * (2 if module.bidirectional else 1), BATCH, module.hidden_size
            h0 = samples.states(*shape)
            yield (input,)
            yield samples.packed(input), (h0, samples.states(*shape)) if module.mode == "LSTM" else h0


class _Attention(_TorchModule):
    def probe_calls(self, module: Any, samples: Samples) -> Iterator[Arguments]:
        if samples.scale == 1:
            inputs = [samples.sequences(width) for width in (module.embed_dim, module.kdim, module.vdim)]
            inputs = inputs if module.batch_first else [x.transpose(0, 1) for x in inputs]
            yield *inputs, ~samples.mask(samples.steps), True, samples.values(samples.steps, samples.steps)


ADAPTERS = (
    _Recurrent("torch.nn.GRU", torch.nn.GRU, nn.GRU),
    _Recurrent("torch.nn.LSTM", torch.nn.LSTM, nn.LSTM),
    _Attention("torch.nn.MultiheadAttention", torch.nn.MultiheadAttention, nn.MultiheadAttention),
)
