"""Adapters for `InterestExtractor` and `InterestEvolving`, the layers around the recurrences of DeepCTR-Torch's DIEN.

Once the recurrences are fused, these layers take most of a training step: the backward pass of `pad_packed_sequence`
copies the whole batch once for each time step, and their small networks also run on the padding. The replacements pack
nothing, and run the networks on the kept steps alone.

Like the originals, they read the lengths back from a GPU. A recorded graph cannot do that, so there the networks run on
the padding too.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmc import nn, tracing
from fastmc.adapters.adapter import Arguments, OutsideAdapter, adapter_of
from fastmc.adapters.families import stand_ins
from fastmc.adapters.families.dynamic_gru import PackedGatedGRU
from fastmc.adapters.families.shapes import has_shape
from fastmc.adapters.probe.inputs import BATCH, ProbeInputs
from fastmc.backends.stock.padding import softmax, zeroed
from fastmc.ops.gated_gru import gated_gru


def _probe_lengths(probe: ProbeInputs) -> Iterator[Tensor]:
    """Lengths with an empty history, and lengths without one. Both have `BATCH` non-empty histories."""
    for lengths in ([probe.steps - 2, 0, probe.steps, 1], [2, probe.steps - 1, 3]):
        yield torch.tensor(lengths, device=probe.device)


def _are_lengths(x: Any, batch: int) -> bool:
    return has_shape(x, batch) and x.dtype in (torch.int64, torch.int32)


def _count_non_empty(lengths: Tensor, steps: int) -> int:
    """The number of non-empty histories, or 0 if one is longer than `steps`, so that such a call falls back."""
    values = lengths.tolist()
    return sum(value > 0 for value in values) if max(values, default=0) <= steps else 0


def _kept(lengths: Tensor, steps: int) -> Tensor:
    return torch.arange(steps, device=lengths.device) < lengths.unsqueeze(1)


def _kept_rows(lengths: Tensor, steps: int) -> Tensor:
    """The indices of the kept steps in a flattened [B,T] batch."""
    return _kept(lengths, steps).flatten().nonzero().squeeze(1)


def _gather_rows(x: Tensor, rows: Tensor) -> Tensor:
    return x.flatten(0, 1).index_select(0, rows)


def _is_fused_gru(layer: Any) -> bool:
    """Whether `layer` is a batch-first GRU with our own `forward`. A subclass's `forward` might not take `mask`."""
    return type(layer).forward in (nn.GRU.forward, stand_ins.GRU.forward) and layer.batch_first


class _InterestExtractor(OutsideAdapter):
    """A GRU over the history. It returns the non-empty histories' states, and DIEN's auxiliary loss."""

    name = "DeepCTR-Torch InterestExtractor"
    arity = 3

    def recognises(self, module: Any) -> bool:
        return hasattr(module, "use_neg") and isinstance(getattr(module, "gru", None), torch.nn.GRU)

    def layer_obstacle(self, module: Any) -> str | None:
        return super().layer_obstacle(module) if _is_fused_gru(module.gru) else "its gru is not a fused batch-first GRU"

    def probe_calls(self, module: Any, probe: ProbeInputs) -> Iterator[Arguments]:
        for lengths in _probe_lengths(probe):
            keys, negatives = (probe.values(len(lengths), probe.steps, module.gru.input_size) for _ in range(2))
            yield keys, lengths, negatives
        yield keys, lengths

    def covers(self, module: Any, args: Arguments) -> bool:
        keys, lengths, negatives = args
        if not has_shape(keys, None, None, None) or not _are_lengths(lengths, keys.shape[0]):
            return False
        if negatives is not None and not has_shape(negatives, *keys.shape):
            return False
        return tracing.is_recording() or _count_non_empty(lengths, keys.shape[1]) > 0

    def run(self, module: Any, args: Arguments) -> tuple[Tensor, Tensor]:
        keys, lengths, negatives = args
        lengths, loss = lengths.to(keys.device).clamp(min=0), torch.zeros(1, device=keys.device)
        states = module.gru(keys, mask=lengths)[0]
        has_loss = module.use_neg and negatives is not None
        if tracing.is_recording():
            loss = _padded_loss(module.auxiliary_net, states, keys, negatives, lengths) if has_loss else loss
            return states[lengths > 0], loss
        if has_loss and len(rows := _kept_rows(lengths - 1, keys.shape[1])):
            # The auxiliary loss trains each state to distinguish the next click from a negative example.
            earlier = _gather_rows(states, rows)
            probabilities = [
                module.auxiliary_net(torch.cat([earlier, _gather_rows(x, rows + 1)], 1)) for x in (keys, negatives)
            ]
            clicked = torch.arange(2 * len(rows), device=keys.device) < len(rows)
            loss = F.binary_cross_entropy(torch.cat(probabilities).flatten(), clicked.float())
        non_empty = lengths > 0
        return states if non_empty.all() else states[non_empty], loss


def _padded_loss(network: Any, states: Tensor, keys: Tensor, negatives: Tensor, lengths: Tensor) -> Tensor:
    """The auxiliary loss for a recorded graph, computed with shapes that do not depend on the lengths."""
    kept = _kept(lengths - 1, keys.shape[1]).unsqueeze(2)
    following = (F.pad(x, (0, 0, 0, 1))[:, 1:] for x in (keys, negatives))
    click, negative = (network(zeroed(torch.cat([states, x], 2), kept)) for x in following)
    # `binary_cross_entropy` clamps its logarithms in the same way, but ONNX has no such operator.
    losses = -click.log().clamp(min=-100) - (1 - negative).log().clamp(min=-100)
    loss: Tensor = zeroed(losses, kept).sum() / (2 * kept.sum()).clamp(min=1)
    return loss


class _InterestEvolving(OutsideAdapter):
    """Attention over the extracted interests, combined with a second recurrence in the way that `gru_type` names."""

    name = "DeepCTR-Torch InterestEvolving"
    arity = 4

    def recognises(self, module: Any) -> bool:
        known = getattr(module, "gru_type", None) in ("GRU", "AIGRU", "AGRU", "AUGRU")
        return known and hasattr(module, "interest_evolution") and hasattr(getattr(module, "attention", 0), "local_att")

    def layer_obstacle(self, module: Any) -> str | None:
        layer, gated = module.interest_evolution, module.gru_type in ("AGRU", "AUGRU")
        if not (isinstance(adapter_of(layer), PackedGatedGRU) if gated else _is_fused_gru(layer)):
            return "its interest_evolution is not fused"
        return super().layer_obstacle(module)

    def probe_calls(self, module: Any, probe: ProbeInputs) -> Iterator[Arguments]:
        width = module.interest_evolution.input_size
        for lengths in _probe_lengths(probe):
            yield probe.states(len(lengths), width), probe.states(BATCH, probe.steps, width), lengths

    def covers(self, module: Any, args: Arguments) -> bool:
        query, keys, lengths, mask = args
        if mask is not None or not has_shape(keys, None, None, None) or not has_shape(query, None, keys.shape[2]):
            return False
        if not _are_lengths(lengths, query.shape[0]):
            return False
        return tracing.is_recording() or 0 < len(keys) == _count_non_empty(lengths, keys.shape[1])

    def run(self, module: Any, args: Arguments) -> Tensor:
        # `keys` holds only the non-empty histories, while `query` and `lengths` cover the whole batch.
        query, keys, lengths, _ = args
        lengths = lengths.to(keys.device)
        if tracing.is_recording():
            # The empty histories get a row of zeros, and their last state is then zeros too.
            rows = torch.where(lengths > 0, (lengths > 0).long().cumsum(0), 0)
            return self._evolve(module, query, F.pad(keys, (0, 0, 0, 0, 1, 0))[rows], lengths.clamp(min=0))
        non_empty, result = (lengths > 0).nonzero().squeeze(1), torch.zeros(query.shape, device=query.device)
        last = self._evolve(module, query[non_empty], keys, lengths[non_empty])
        return result.index_copy(0, non_empty, last.to(result.dtype))

    def _evolve(self, module: Any, query: Tensor, keys: Tensor, lengths: Tensor) -> Tensor:
        layer = module.interest_evolution
        last: Tensor
        if module.gru_type == "GRU":
            states = layer(keys, mask=lengths)[0]
            last = _scores(module.attention, query, states, lengths).unsqueeze(1).bmm(states).squeeze(1)
        elif module.gru_type == "AIGRU":
            weighted = keys * _scores(module.attention, query, keys, lengths).unsqueeze(2)
            last = layer(weighted, mask=lengths)[1].squeeze(0)
        else:
            adapter: Any = adapter_of(layer)
            gate = _scores(module.attention, query, keys, lengths)
            last = gated_gru(keys, gate, *adapter.weights(layer), mask=lengths, mode=adapter.mode)
        return last


def _scores(attention: Any, query: Tensor, keys: Tensor, lengths: Tensor) -> Tensor:
    """The attention scores [B,T] of `query` [B,D] over `keys` [B,T,D], with zeros in the padding."""
    batch, steps, _ = keys.shape
    network = attention.local_att
    if tracing.is_recording():
        padded, allowed = network(query.unsqueeze(1), keys).squeeze(2), _kept(lengths, steps)
        return softmax(padded, allowed, 1) if attention.weight_normalization else zeroed(padded, allowed)
    rows = _kept_rows(lengths, steps)
    if any(isinstance(layer, (torch.nn.BatchNorm1d, torch.nn.SyncBatchNorm)) for layer in network.modules()):
        # The Dice activation has a batch norm, whose statistics include the padding in the original.
        kept = _gather_rows(network(query.unsqueeze(1), keys), rows)
    else:
        kept = network(query.index_select(0, rows // steps).unsqueeze(1), _gather_rows(keys, rows).unsqueeze(1))
    scores: Tensor = kept.new_full((batch * steps,), -torch.inf if attention.weight_normalization else 0)
    scores = scores.index_copy(0, rows, kept.flatten()).view(batch, steps)
    return scores.softmax(1) if attention.weight_normalization else scores


ADAPTERS = (_InterestExtractor(), _InterestEvolving())
