"""Attention for a batch without padding, whose samples lie end to end."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastmc import tracing
from fastmc.backends.calls import VarlenAttn
from fastmc.ops.arguments import Arguments, as_number, check_integer, check_probability, check_window
from fastmc.ops.fused import FusedOp

_NAME = "varlen_attn"


def _flops(call: VarlenAttn) -> int:
    """As for the batch padded to `max_q` and `max_k`, since the offsets' values may be out of reach."""
    _, heads, width = call.query.shape
    return 2 * (call.cu_seq_q.shape[0] - 1) * heads * call.max_q * call.max_k * (width + call.value.shape[2])


def _check_sizes(check: Arguments, query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
    heads, key_heads = query.shape[1], key.shape[1]
    if key.shape[2] != query.shape[2]:
        raise check.wrong_shape("key", key, f"a width of {query.shape[2]}", "the query's own")
    if value.shape[:2] != key.shape[:2]:
        raise ValueError(
            f"{_NAME}: value has shape {tuple(value.shape)}, but key {tuple(key.shape)} needs "
            f"{key.shape[0]} rows and {key_heads} heads: one value for each key"
        )
    if key_heads != heads and not (enable_gqa and key_heads > 0 and heads % key_heads == 0):
        expected = f"a divisor of {heads}" if enable_gqa else f"{heads} unless enable_gqa is set"
        raise ValueError(f"{_NAME}: key has {key_heads} heads, but must have {expected}")


def _bound(name: str, value: int, packed: Tensor) -> Any:
    """An exported file has no use for it, and reads the longest length from the offsets."""
    return 0 if tracing.exporter() else torch.sym_min(check_integer(_NAME, name, value, 0), packed.shape[0])


def _build(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor,
    max_q: int,
    max_k: int,
    scale: float | None,
    window_size: Sequence[int],
    enable_gqa: bool,
    dropout_p: float,
) -> tuple[VarlenAttn, Arguments]:
    check = Arguments(_NAME, "query", query)
    query = check.sequence("query", query, "[rows,heads,d]")
    key, value = check.sequence("key", key, "[rows,heads,d]"), check.sequence("value", value, "[rows,heads,dv]")
    _check_sizes(check, query, key, value, enable_gqa)
    cu_seq_q, cu_seq_k = check.offsets("cu_seq_q", cu_seq_q), check.offsets("cu_seq_k", cu_seq_k)
    if cu_seq_k.shape != cu_seq_q.shape:
        raise ValueError(
            f"{_NAME}: cu_seq_k has {cu_seq_k.shape[0]} offsets, but cu_seq_q has {cu_seq_q.shape[0]}: "
            "both must describe the same samples"
        )
    dropout_p = check_probability(_NAME, "dropout_p", dropout_p)
    window_left, window_right = check_window(_NAME, window_size)
    call = VarlenAttn(
        query=query,
        key=key,
        value=value,
        cu_seq_q=cu_seq_q,
        cu_seq_k=cu_seq_k,
        seed=check.seed(dropout_p),
        max_q=_bound("max_q", max_q, query),
        max_k=_bound("max_k", max_k, key),
        dropout_p=dropout_p,
        scale=1 / math.sqrt(query.shape[2]) if scale is None else as_number(_NAME, "scale", scale, "a number or None"),
        window_left=window_left,
        window_right=window_right,
    )
    return call, check


_OP = FusedOp(
    _NAME,
    VarlenAttn,
    _build,
    shapes=lambda call: [(*call.query.shape[:2], call.value.shape[2])],
    flops=_flops,
    # With dropout, the reference would draw another mask than SDPA did.
    needs_second_order=lambda call: call.dropout_p == 0,
)


def varlen_attn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor,
    max_q: int,
    max_k: int,
    *,
    scale: float | None = None,
    window_size: Sequence[int] = (-1, -1),
    enable_gqa: bool = False,
    dropout_p: float = 0.0,
) -> Tensor:
    """Attention within each sample of a batch that has no padding, as `torch.nn.attention.varlen.varlen_attn`.

    Bad offsets, or a sample longer than `max_q` or `max_k`, raise on a CPU. On a GPU they are clamped, since a check
    would wait for the device.

    Args:
        query: [rows,heads,d], one sample after another.
        key: [key rows,heads,d].
        value: [key rows,heads,dv].
        cu_seq_q: int32 or int64 [B+1]: 0, and then the running total of the samples' queries.
        cu_seq_k: the same for their keys.
        max_q: the most queries that a sample may have.
        max_k: the most keys that a sample may have.
        scale: multiplies the scores; `d ** -0.5` by default.
        window_size: query i sees keys i - left to i + right, where a sample's last query lines up with its last key.
            -1 is no limit, so (-1, 0) is causal.
        enable_gqa: let groups of query heads share a key and value head.
        dropout_p: the share of weights to drop.

    Returns:
        [rows,heads,dv]. A query that sees no key gives zeros.

    Example:
        >>> x, offsets = torch.randn(8, 2, 16), torch.tensor([0, 3, 8])  # samples of 3 and 5 positions
        >>> varlen_attn(x, x, x, offsets, offsets, 5, 5, window_size=(-1, 0)).shape
        torch.Size([8, 2, 16])
    """
    window = tuple(window_size) if isinstance(window_size, list) else window_size  # a list has no signature
    return _OP(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, scale, window, enable_gqa, dropout_p)[0]
