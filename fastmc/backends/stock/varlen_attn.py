"""Attention within samples that are packed end to end. Torch's own `varlen_attn` has no CPU or float32 kernel."""

import torch
from torch import Tensor

from fastmc import private
from fastmc.backends.calls import VarlenAttn
from fastmc.backends.stock.masked_attention import masked_attention
from fastmc.reference.varlen_attn import as_batch, as_padded, checked_offsets


def attend_padded(call: VarlenAttn) -> list[Tensor]:
    """Attend on a padded copy. No shape depends on the offsets' values, so this can be compiled and exported."""
    padded, queries = as_padded(call)
    return [queries.pack(masked_attention(padded)[0], call.query.shape[0])]


def varlen_attn(call: VarlenAttn) -> list[Tensor]:
    """Attend one sample at a time in eager mode on a CPU, where reading the offsets is free, and otherwise pad."""
    if not call.query.is_cpu or torch.compiler.is_compiling() or private.is_making_a_graph() or len(call.cu_seq_q) == 1:
        return attend_padded(call)

    query_lengths = checked_offsets(call.cu_seq_q, call.query.shape[0], call.max_q, "q").diff().tolist()
    key_lengths = checked_offsets(call.cu_seq_k, call.key.shape[0], call.max_k, "k").diff().tolist()
    outputs = []
    for sample in zip(
        call.query.split(query_lengths), call.key.split(key_lengths), call.value.split(key_lengths), strict=True
    ):
        [output] = masked_attention(as_batch(call, *(x.transpose(0, 1).unsqueeze(0) for x in sample), None, None))
        outputs.append(output.squeeze(0).transpose(0, 1))
    return [torch.cat(outputs)]
