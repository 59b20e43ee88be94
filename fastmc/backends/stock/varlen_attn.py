"""Attention within samples that are packed end to end. Torch's own `varlen_attn` has no CPU or float32 kernel."""

import torch
from torch import Tensor

from fastmc import private
from fastmc.backends.calls import MaskedAttention, VarlenAttn
from fastmc.backends.stock.masked_attention import masked_attention
from fastmc.reference.varlen_attn import PaddedSamples, checked_offsets


def _attend(
    call: VarlenAttn, query: Tensor, key: Tensor, value: Tensor, query_mask: Tensor | None, key_mask: Tensor | None
) -> Tensor:
    """Run `masked_attention` on a batch [B,heads,*,d], with the options of `call`."""
    batch_call = MaskedAttention(
        query=query,
        key=key,
        value=value,
        attn_mask=None,
        key_mask=key_mask,
        query_mask=query_mask,
        seed=call.seed,
        dropout_p=call.dropout_p,
        scale=call.scale,
        causal="none",
        need_weights=False,
        align="bottom_right",
        window_left=call.window_left,
        window_right=call.window_right,
    )
    return masked_attention(batch_call)[0]


def attend_padded(call: VarlenAttn) -> list[Tensor]:
    """Attend on a padded copy. No shape depends on the offsets' values, so this can be compiled and exported."""
    rows = call.query.shape[0]
    queries = PaddedSamples.of(call.cu_seq_q, rows, call.max_q, "q")
    keys = PaddedSamples.of(call.cu_seq_k, call.key.shape[0], call.max_k, "k")
    output = _attend(call, queries.pad(call.query), keys.pad(call.key), keys.pad(call.value), queries.kept, keys.kept)
    return [queries.pack(output, rows)]


def varlen_attn(call: VarlenAttn) -> list[Tensor]:
    """Attend one sample at a time in eager mode on a CPU, where reading the offsets is free, and otherwise pad."""
    if not call.query.is_cpu or torch.compiler.is_compiling() or private.is_intercepted() or len(call.cu_seq_q) == 1:
        return attend_padded(call)

    query_lengths = checked_offsets(call.cu_seq_q, call.query.shape[0], call.max_q, "q").diff().tolist()
    key_lengths = checked_offsets(call.cu_seq_k, call.key.shape[0], call.max_k, "k").diff().tolist()
    outputs = []
    for sample in zip(
        call.query.split(query_lengths), call.key.split(key_lengths), call.value.split(key_lengths), strict=True
    ):
        query, key, value = (x.transpose(0, 1).unsqueeze(0) for x in sample)
        outputs.append(_attend(call, query, key, value, None, None).squeeze(0).transpose(0, 1))
    return [torch.cat(outputs)]
