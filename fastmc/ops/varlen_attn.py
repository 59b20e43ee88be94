"""Attention for a batch whose samples are concatenated without padding, and delimited by offsets."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastmc import reference, tracing
from fastmc.backends import stock
from fastmc.backends.calls import VarlenAttn
from fastmc.exporting.varlen_attn import varlen_attn as exported
from fastmc.runtime.arguments import Arguments, as_number, check_integer, check_probability, check_window
from fastmc.runtime.planning import Op
from fastmc.runtime.record import Case, OpRecord

_NAME = "varlen_attn"


def _flops(call: VarlenAttn) -> int:
    """Count as if the batch were padded to `max_q` and `max_k`, since the offsets' values may not be readable here."""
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


def _max_length(name: str, value: int, packed: Tensor) -> Any:
    """Check `max_q` or `max_k`, and limit it to the number of rows.

    An exported graph does not use the value: it finds the longest length from the offsets.
    """
    # Dynamo makes `min` symbolic by itself, and in torch 2.11 it refuses `sym_min` of two constants.
    smaller: Any = min if torch.compiler.is_dynamo_compiling() else torch.sym_min
    return 0 if tracing.exporter() else smaller(check_integer(_NAME, name, value, 0), packed.shape[0])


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
        max_q=_max_length("max_q", max_q, query),
        max_k=_max_length("max_k", max_k, key),
        dropout_p=dropout_p,
        scale=1 / math.sqrt(query.shape[2]) if scale is None else as_number(_NAME, "scale", scale, "a number or None"),
        window_left=window_left,
        window_right=window_right,
    )
    return call, check


def _cases() -> Iterator[Case]:
    offsets = torch.tensor([0, 70, 70, 71, 90], dtype=torch.int32)
    yield Case("", partial(varlen_attn, window_size=(-1, 0)), (*torch.randn(3, 90, 2, 32), offsets, offsets, 70, 70))


_OP = Op(
    OpRecord(
        "varlen_attn",
        VarlenAttn,
        _build,
        reference=reference.varlen_attn,
        stock=stock.varlen_attn,
        exported=exported,
        cases=_cases,
        shapes=lambda call: [(*call.query.shape[:2], call.value.shape[2])],
        flops=_flops,
        # With dropout the reference cannot supply a second derivative, as it would draw a different mask from SDPA's.
        needs_second_order=lambda call: call.dropout_p == 0,
    )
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
    """Compute attention within each sample of a batch whose samples are concatenated without padding.

    It follows `torch.nn.attention.varlen.varlen_attn`, which has no CPU or float32 kernel. It adds `dropout_p`, and
    lacks `return_aux`, `seqused_k`, `block_table` and `num_splits`. A query that sees no key gives zeros.

    Args:
        query: The queries of all the samples, one sample after another, `[rows,heads,d]`.
        key: The keys, `[key_rows,heads,d]`.
        value: The values, `[key_rows,heads,dv]`.
        cu_seq_q: The samples' offsets in `query`, int32 or int64 `[B+1]`: 0, and then the running total of their
            lengths, which ends at `rows`. A sample may be empty.
        cu_seq_k: The same for `key` and `value`.
        max_q: An upper bound on the number of queries in a sample.
        max_k: An upper bound on the number of keys in a sample.
        scale: The factor that multiplies the scores. The default is `d ** -0.5`.
        window_size: A pair `(left, right)`. A query sees the keys from `left` before its diagonal to `right` after it,
            where a sample's last query lines up with its last key. A side of -1 has no limit, so `(-1, 0)` is causal
            attention.
        enable_gqa: Whether groups of query heads may share one key and value head (grouped-query attention).
        dropout_p: The probability of dropping each attention weight.

    Returns:
        The output, `[rows,heads,dv]`.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape, device or value. On a CPU this includes bad offsets, and a sample
            that is longer than `max_q` or `max_k`. On a GPU those are clamped instead, because checking them would wait
            for the device.

    Example:
        >>> import torch
        >>> import fastmc
        >>> x, offsets = torch.randn(8, 2, 16), torch.tensor([0, 3, 8])  # two samples, of 3 and 5 positions
        >>> fastmc.varlen_attn(x, x, x, offsets, offsets, 5, 5, window_size=(-1, 0)).shape
        torch.Size([8, 2, 16])
    """
    window = tuple(window_size) if isinstance(window_size, list) else window_size  # a signature cannot hold a list
    return _OP(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, scale, window, enable_gqa, dropout_p)[0]
