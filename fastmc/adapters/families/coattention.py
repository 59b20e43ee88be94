"""Adapters for CS224n's `BiDAFAttention`, and for the `CQAttention` of QANet and of VSLNet.

All three compute `bi_attention` in mode "coattention". They differ in their weights' names, their layout, and whether a
projection follows.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmc import tracing
from fastmc.adapters.adapter import Arguments, OutsideAdapter
from fastmc.adapters.families.shapes import has_shape, shape_at
from fastmc.adapters.probe.inputs import BATCH, ProbeInputs
from fastmc.ops.bi_attention import bi_attention


@dataclass
class _Coattention(OutsideAdapter):
    name: str
    weights: tuple[str, str, str]  # The names of the weights for the context [D,1], query [D,1] and product [1,1,D].
    channels_first: bool = False  # Whether the inputs and the output are [B,D,T].
    projected: bool = False  # Whether the layer `cqa_linear` is applied to the output.

    class_names = ("BiDAFAttention", "CQAttention")
    arity = 4
    called_children = ("dropout", "cqa_linear")

    def recognises(self, module: Any) -> bool:
        shapes = [shape_at(module, name) for name in self.weights]
        width = shapes[0][0] if shapes[0] else 0
        return shapes == [(width, 1), (width, 1), (1, 1, width)] and hasattr(module, "cqa_linear") == self.projected

    def prepare_probe(self, copy: Any) -> None:
        # With a probability of 0, the probe could not see where the module applies its dropout.
        dropout = getattr(copy, _dropout_name(copy), None)
        if isinstance(dropout, torch.nn.Dropout):
            dropout.p = 0.25
        elif isinstance(dropout, (int, float)):
            setattr(copy, _dropout_name(copy), 0.25)

    def probe_calls(self, module: Any, probe: ProbeInputs) -> Iterator[Arguments]:
        width = self._width(module)
        inputs = probe.sequences(width), probe.values(BATCH, 4, width)
        context, query = (x.mT.contiguous() if self.channels_first else x for x in inputs)
        for dtype in (torch.bool, probe.dtype):
            yield context, query, probe.mask(probe.steps).to(dtype), probe.mask(4).roll(1, 0).to(dtype)

    def covers(self, module: Any, args: Arguments) -> bool:
        shape = (self._width(module), None) if self.channels_first else (None, self._width(module))
        for x, mask in zip(args[:2], args[2:], strict=True):
            if not has_shape(x, None, *shape) or x.shape[0] != args[0].shape[0]:
                return False
            if not has_shape(mask, x.shape[0], x.shape[2 if self.channels_first else 1]):
                return False
            # For a fully masked sample the originals average over the padding, while the op gives zeros. So such a
            # batch falls back on the original, as does a recorded graph, which cannot look for one.
            if not tracing.can_read_values(mask) or not _kept(mask).any(1).all():
                return False
        return True

    def run(self, module: Any, args: Arguments) -> Tensor:
        context, query, context_mask, query_mask = args
        if self.channels_first:
            context, query = context.mT, query.mT
        weight = torch.cat([getattr(module, name).flatten() for name in self.weights])
        if isinstance(bias := getattr(module, "bias", None), Tensor):
            # The bias cancels in both softmaxes, but weight decay and DistributedDataParallel still need it to get a
            # gradient. Adding an empty sum of it gives it a gradient of zero.
            weight = weight + bias.flatten()[:0].sum()
        output: Tensor = bi_attention(
            context,
            query,
            weight,
            _kept(context_mask),
            _kept(query_mask),
            mode="coattention",
            score_context=_dropped(module, context),
            score_query=_dropped(module, query),
        ).to(context.dtype)
        if self.projected:
            output = module.cqa_linear(output)
        return output.mT if self.channels_first else output

    def _width(self, module: Any) -> int:
        width: int = getattr(module, self.weights[0]).shape[0]
        return width


def _dropout_name(module: Any) -> str:
    """The name of the attribute that holds the module's dropout, which is a probability or a layer."""
    return "drop_prob" if hasattr(module, "drop_prob") else "dropout"


def _dropped(module: Any, x: Tensor) -> Tensor | None:
    """`x` after the module's dropout, or None if the dropout is inactive."""
    dropout = getattr(module, _dropout_name(module), 0.0)
    if callable(dropout):
        dropped: Tensor = dropout(x)
        return None if dropped is x else dropped
    return F.dropout(x, dropout) if module.training and dropout > 0 else None


def _kept(mask: Tensor) -> Tensor:
    """The mask as bools. The originals add `(1 - mask) * -1e30` to the scores, so a fraction hides a position too."""
    return mask if mask.dtype == torch.bool else mask >= 1


ADAPTERS = (
    _Coattention("CS224n BiDAFAttention", ("c_weight", "q_weight", "cq_weight")),
    _Coattention("QANet CQAttention", ("w4C", "w4Q", "w4mlu"), channels_first=True),
    _Coattention("VSLNet CQAttention", ("w4C", "w4Q", "w4mlu"), projected=True),
)
