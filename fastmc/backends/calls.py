"""What a backend receives: one checked, normalised call for each op.

Calls are built by keyword, and list their tensors before their options. csrc/common/calls.h has the same lists,
and a native module loads only if they match. A new option goes at the end, with a default, and a new
tensor after the other tensors, as an optional one.

In every call:

- All tensors are on one device, with any strides and alignment.
- The first tensor's dtype is the call's dtype, and the dtype of every output. Fields marked "mixed"
  may be float32 beside half-precision data, each on its own.
- Where a call's `autocast` names a dtype, that is the call's dtype instead, and all its floating tensors are
  "mixed". The kernels then read float32 as it is, which saves a cast of each input and of its gradient.
- A padding mask is None, bool [B,T] with any pattern, or int64 lengths [B] of unchecked range.
- A `packed_batch` above 0 is the number of samples in a PackedSequence. Every tensor [B,T,*] is then its rows [R,*],
  `batch_sizes` is its own on the CPU, the samples are longest first, and there is no mask.
- Masks, `reset` and offsets are copied for the backward pass, since their owner may change them.
- A window lets query i see the keys from i - left to i + right, counted from a diagonal. -1 is no limit.
- Batches and lengths may be 0. Widths are at least 1.
"""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

BiAttentionMode = Literal["max", "coattention"]
GatedMode = Literal["dmn", "agru", "augru"]
Cell = Literal["gru", "lstm"]
MemoryVariant = Literal["dmn", "dmn+"]
Causal = Literal["none", "top_left", "bottom_right"]
Align = Literal["top_left", "bottom_right"]
Autocast = Literal["off", "float16", "bfloat16"]


class TrilinearSimilarity(NamedTuple):
    """Outputs: scores [B,T,J]."""

    context: Tensor  # [B,T,D]
    query: Tensor  # [B,J,D]
    weight: Tensor  # [3D], mixed
    bias: Tensor | None  # [1], mixed
    autocast: Autocast = "off"


class BiAttention(NamedTuple):
    """Outputs: [B,T,4D] with `concat`, else c2q and q2c [B,T,D]; then weights [B,T,J] if needed."""

    context: Tensor  # [B,T,D]
    query: Tensor  # [B,J,D]
    weight: Tensor  # [3D], mixed
    context_mask: Tensor | None
    query_mask: Tensor | None
    score_context: Tensor | None  # [B,T,D]
    score_query: Tensor | None  # [B,J,D]
    mode: BiAttentionMode
    zero_padding: bool
    concat: bool
    need_weights: bool
    autocast: Autocast = "off"


class GatedGRU(NamedTuple):
    """Outputs: last state [B,H]; then states [B,T,H] if asked for."""

    input: Tensor  # [B,T,I]
    gate: Tensor  # [B,T], mixed
    weight_ih: Tensor  # [KH,I], mixed. K is 2 (reset, new) for "agru", else 3 (reset, update, new)
    weight_hh: Tensor  # [KH,H], mixed
    bias_ih: Tensor | None  # [KH], mixed
    bias_hh: Tensor | None  # [KH], mixed
    mask: Tensor | None
    h0: Tensor | None  # [B,H], mixed
    batch_sizes: Tensor | None
    mode: GatedMode
    return_states: bool
    packed_batch: int = 0


class Recurrent(NamedTuple):
    """Outputs: states [B,T,NH] for N directions, last h [N,B,H]; then last c [N,B,H] for an LSTM."""

    input: Tensor  # [B,T,I]
    mask: Tensor | None
    h0: Tensor | None  # [N,B,H], mixed, as are all below
    c0: Tensor | None  # [N,B,H]
    weight_ih: Tensor  # [KH,I], in torch's order of blocks
    weight_hh: Tensor  # [KH,H]
    bias_ih: Tensor | None  # [KH]
    bias_hh: Tensor | None  # [KH]
    reverse_weight_ih: Tensor | None  # these four are for a bidirectional layer
    reverse_weight_hh: Tensor | None
    reverse_bias_ih: Tensor | None
    reverse_bias_hh: Tensor | None
    reset: Tensor | None  # bool [B,T]: a new sequence starts at this step, if it is kept
    batch_sizes: Tensor | None
    cell: Cell
    bidirectional: bool
    packed_batch: int = 0


class RecurrentStack(NamedTuple):
    """All the layers of a GRU or LSTM module, with its tensors as the caller gave them.

    Outputs: the last layer's states, laid out as `input`; last h [layers * N, B, *]; then last c for an LSTM.
    Lengths may be on the CPU beside an input that is not, and autocast has not been applied.
    """

    input: Tensor  # [B,T,I] with `batch_first`, else [T,B,I]; or the rows [R,I] of a PackedSequence
    mask: Tensor | None
    reset: Tensor | None
    batch_sizes: Tensor | None
    h0: Tensor | None  # [layers * N, B, *]
    c0: Tensor | None
    weights: tuple[Tensor, ...]  # in torch's order: by layer, then by direction
    cell: Cell
    batch: int
    hidden_size: int
    proj_size: int  # 0 for no projection
    layers: int
    bidirectional: bool
    bias: bool
    dropout: float  # between layers; 0 outside training
    training: bool
    batch_first: bool
    packed: bool


class EpisodicMemory(NamedTuple):
    """Outputs: the memory after each pass [B,P,H]; the gates' logits [B,P,T], -1e4 in the padding.

    DMN+ updates the memory with a ReLU layer for each pass, on [memory; episode; question]. It has no
    `bilinear`, `update_weight_hh` or `update_bias_hh`.
    """

    facts: Tensor  # [B,T,H]
    question: Tensor  # [B,H], mixed, as are all below
    mask: Tensor | None
    gate_weight: Tensor  # [H,7H+2]; [H,4H] for DMN+
    gate_bias: Tensor  # [H]
    out_weight: Tensor  # [1,H]
    out_bias: Tensor  # [1]
    bilinear: Tensor | None  # [H,H]
    weight_ih: Tensor  # [3H,H], of the episode's GRU; 2H rows for DMN+
    weight_hh: Tensor
    bias_ih: Tensor
    bias_hh: Tensor
    update_weight_ih: Tensor  # [3H,H], of a GRU cell; for DMN+ the layers' weights, [PH,3H]
    update_weight_hh: Tensor | None
    update_bias_ih: Tensor  # [3H]; [PH] for DMN+
    update_bias_hh: Tensor | None
    passes: int
    variant: MemoryVariant


class MaskedAttention(NamedTuple):
    """Outputs: [B,heads,L,dv]; then the weights after dropout [B,heads,L,S] if needed."""

    query: Tensor  # [B,heads,L,d]
    key: Tensor  # [B,kv_heads,S,d]; query head h uses key head h // (heads // kv_heads)
    value: Tensor  # [B,kv_heads,S,dv]
    attn_mask: Tensor | None  # [B,heads,L,S], often expanded; bool or floating, mixed
    key_mask: Tensor | None
    query_mask: Tensor | None
    seed: Tensor | None  # int64 [2], contiguous, each below 2**31; None without dropout
    dropout_p: float
    scale: float
    causal: Causal
    need_weights: bool
    align: Align = "top_left"  # the window's diagonal, unless `causal` names one
    window_left: int = -1
    window_right: int = -1


class SelfAttention(NamedTuple):
    """A whole `nn.MultiheadAttention` on one input, with no gradients. All floating tensors have one dtype.

    Outputs: the result, laid out as `input`; then the weights [B,heads,L,L], or their mean [B,L,L], if needed.
    """

    input: Tensor  # [B,L,E] with `batch_first`, else [L,B,E]
    padding: Tensor | None  # bool [B,L], where True hides a key
    in_weight: Tensor  # [3E,E]
    in_bias: Tensor | None
    out_weight: Tensor  # [E,E]
    out_bias: Tensor | None
    heads: int
    batch_first: bool
    is_causal: bool
    need_weights: bool
    average_weights: bool


class VarlenAttn(NamedTuple):
    """Outputs: [R,heads,dv]. Samples lie end to end, and a sample's last query lines up with its last key.

    The offsets' values are unchecked. Dropout numbers a weight's row as head * R + its query's row, and its column
    from the sample's first key.
    """

    query: Tensor  # [R,heads,d]
    key: Tensor  # [K,kv_heads,d]; query head h uses key head h // (heads // kv_heads)
    value: Tensor  # [K,kv_heads,dv]
    cu_seq_q: Tensor  # int32 or int64 [B+1]: sample b has the rows from cu_seq_q[b] up to cu_seq_q[b+1]
    cu_seq_k: Tensor  # the same for the keys and values
    seed: Tensor | None  # as for MaskedAttention
    max_q: int  # no sample has more queries; at most R
    max_k: int  # at most K
    dropout_p: float
    scale: float
    window_left: int
    window_right: int


class Dropout(NamedTuple):
    """Outputs: residual + dropout(relu(input)) [R,W]."""

    input: Tensor  # [R,W]
    residual: Tensor | None  # [R,W]
    seed: Tensor  # as for MaskedAttention, but always on the CPU
    dropout_p: float
    relu: bool


def dtype_of(call: Any) -> torch.dtype:
    """The call's dtype, which all its outputs have."""
    autocast = getattr(call, "autocast", "off")
    dtype: torch.dtype = call[0].dtype if autocast == "off" else getattr(torch, autocast)
    return dtype
