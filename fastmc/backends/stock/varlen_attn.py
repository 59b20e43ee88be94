"""Attention within samples that lie end to end. Torch's own `varlen_attn` has no CPU or float32 kernel."""

from functools import partial

import torch
from torch import Tensor

from fastmc import private
from fastmc.backends.calls import MaskedAttention, VarlenAttn
from fastmc.backends.stock.masked_attention import masked_attention
from fastmc.reference.varlen_attn import PaddedSamples, checked_offsets


def varlen_attn(call: VarlenAttn) -> list[Tensor]:
    """One sample at a time where the offsets can be read for free, and otherwise on a padded copy."""
    batch_call = partial(
        MaskedAttention,
        attn_mask=None,
        seed=call.seed,
        dropout_p=call.dropout_p,
        scale=call.scale,
        causal="none",
        need_weights=False,
        align="bottom_right",
        window_left=call.window_left,
        window_right=call.window_right,
    )
    rows, columns = call.query.shape[0], call.key.shape[0]
    if not call.query.is_cpu or torch.compiler.is_compiling() or private.is_intercepted() or len(call.cu_seq_q) == 1:
        queries = PaddedSamples.of(call.cu_seq_q, rows, call.max_q, "q")
        keys = PaddedSamples.of(call.cu_seq_k, columns, call.max_k, "k")
        query, key, value = queries.pad(call.query), keys.pad(call.key), keys.pad(call.value)
        [output] = masked_attention(batch_call(query, key, value, key_mask=keys.kept, query_mask=queries.kept))
        return [queries.pack(output, rows)]

    query_lengths = checked_offsets(call.cu_seq_q, rows, call.max_q, "q").diff().tolist()
    key_lengths = checked_offsets(call.cu_seq_k, columns, call.max_k, "k").diff().tolist()
    outputs = []
    for sample in zip(
        call.query.split(query_lengths), call.key.split(key_lengths), call.value.split(key_lengths), strict=True
    ):
        query, key, value = (x.transpose(0, 1).unsqueeze(0) for x in sample)
        [output] = masked_attention(batch_call(query, key, value, key_mask=None, query_mask=None))
        outputs.append(output.squeeze(0).transpose(0, 1))
    return [torch.cat(outputs)]
