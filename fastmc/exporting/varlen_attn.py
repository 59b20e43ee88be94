"""Exporting `varlen_attn`, as ordinary attention on a copy that is padded to the longest sample."""

import torch.nn.functional as F
from torch import Tensor

from fastmc import tracing
from fastmc.backends.calls import VarlenAttn
from fastmc.backends.stock.varlen_attn import attend_padded


def _longest(offsets: Tensor) -> int:
    """The length of the longest sample, and at least 1.

    The exported file computes it from the offsets, since `max_q` and `max_k` would be fixed at the example's values.
    """
    longest = F.pad(offsets[1:] - offsets[:-1], (0, 1), value=1).max().long()
    return longest if tracing.exporter() == "jit" else longest.item()  # type: ignore[return-value]


def varlen_attn(call: VarlenAttn) -> list[Tensor]:
    return attend_padded(call._replace(max_q=_longest(call.cu_seq_q), max_k=_longest(call.cu_seq_k)))
