"""Attention within samples that are packed end to end.

Torch's own `varlen_attn` serves where it can. It has no CPU or float32 kernel, and no dropout.
"""

from typing import Any

import torch
from torch import Tensor

from fastmc import private
from fastmc.backends.calls import VarlenAttn
from fastmc.backends.stock.masked_attention import masked_attention
from fastmc.backends.stock.padding import zeroed
from fastmc.reference.varlen_attn import as_batch, as_padded, checked_offsets


def attend_padded(call: VarlenAttn) -> list[Tensor]:
    """Attend on a padded copy. No shape depends on the offsets' values, so this can be compiled and exported."""
    padded, queries = as_padded(call)
    return [queries.pack(masked_attention(padded)[0], call.query.shape[0])]


def _has_flash_kernel(call: VarlenAttn) -> bool:
    if (
        not call.query.is_cuda
        or call.dropout_p
        or call.scale <= 0
        or call.query.shape[2] % 8
        or not call.max_q * call.max_k
    ):
        return False
    as_one_sample = (x.transpose(0, 1).unsqueeze(0) for x in call[:3])
    is_grouped = call.query.shape[1] != call.key.shape[1]
    params = torch.backends.cuda.SDPAParams(*as_one_sample, None, 0.0, False, is_grouped)  # type: ignore[arg-type, call-arg]
    return torch.backends.cuda.can_use_flash_attention(params)


def _clamped(offsets: Tensor, rows: int) -> Tensor:
    """Torch's kernels trust their offsets, and would read out of bounds."""
    return offsets.clamp(0, rows).cummax(0).values.int()


def _kept_rows(offsets: Tensor, rows: int, longest: int, is_attended: Tensor) -> Tensor:
    """Bool [rows,1,1]: whether a row is among the first `longest` of a sample for which `is_attended` [B] holds."""
    row = torch.arange(rows, device=offsets.device, dtype=offsets.dtype)
    ends = torch.minimum(offsets[1:], offsets[:-1] + longest * is_attended)
    sample = torch.bucketize(row, offsets[1:-1], right=True)
    return ((row >= offsets[0]) & (row < ends[sample]))[:, None, None]


def _attend_on_flash(call: VarlenAttn) -> list[Tensor]:
    """Torch's kernels write neither the output nor the gradients of a row that is in no sample, so those are zeroed."""
    from torch.nn.attention import varlen

    rows, key_rows, group = len(call.query), len(call.key), call.query.shape[1] // call.key.shape[1]
    offsets, key_offsets = _clamped(call.cu_seq_q, rows), _clamped(call.cu_seq_k, key_rows)
    is_attended = (offsets.diff() > 0) & (key_offsets.diff() > 0)
    kept = _kept_rows(offsets, rows, call.max_q, is_attended)
    kept_keys = _kept_rows(key_offsets, key_rows, call.max_k, is_attended)
    key, value = zeroed(call.key, kept_keys), zeroed(call.value, kept_keys)
    if group > 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    sizes, window = (offsets, key_offsets, call.max_q, call.max_k), (call.window_left, call.window_right)
    output: Any = varlen.varlen_attn(zeroed(call.query, kept), key, value, *sizes, scale=call.scale, window_size=window)
    return [zeroed(output, kept)]


def varlen_attn(call: VarlenAttn) -> list[Tensor]:
    """In eager mode on a CPU, where reading the offsets is free, attend one sample at a time."""
    if torch.compiler.is_compiling() or private.is_making_a_graph() or len(call.cu_seq_q) == 1:
        return attend_padded(call)
    if not call.query.is_cpu:
        return _attend_on_flash(call) if _has_flash_kernel(call) else attend_padded(call)

    query_lengths = checked_offsets(call.cu_seq_q, call.query.shape[0], call.max_q, "q").diff().tolist()
    key_lengths = checked_offsets(call.cu_seq_k, call.key.shape[0], call.max_k, "k").diff().tolist()
    outputs = []
    for sample in zip(
        call.query.split(query_lengths), call.key.split(key_lengths), call.value.split(key_lengths), strict=True
    ):
        [output] = masked_attention(as_batch(call, *(x.transpose(0, 1).unsqueeze(0) for x in sample), None, None))
        outputs.append(output.squeeze(0).transpose(0, 1))
    return [torch.cat(outputs)]
