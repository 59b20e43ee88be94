"""What a backend receives: one checked, normalised call for each op.

In every call:

- All tensors are on one device, with any strides and alignment.
- The first tensor's dtype is the call's dtype, and the dtype of every output. Fields marked "wide"
  may be float32 instead, each on its own.
- A padding mask is None, bool [B,T] with any pattern, or int64 lengths [B] of unchecked range.
- Batches and lengths may be 0. Widths are at least 1.
"""

from typing import NamedTuple

from torch import Tensor


class TrilinearSimilarity(NamedTuple):
    """Outputs: scores [B,T,J]."""

    context: Tensor  # [B,T,D]
    query: Tensor  # [B,J,D]
    weight: Tensor  # [3D], wide
    bias: Tensor | None  # [1], wide


class BiAttention(NamedTuple):
    """Outputs: [B,T,4D] with `concat`, else c2q and q2c [B,T,D]; then weights [B,T,J] if needed."""

    context: Tensor  # [B,T,D]
    query: Tensor  # [B,J,D]
    weight: Tensor  # [3D], wide
    context_mask: Tensor | None
    query_mask: Tensor | None
    score_context: Tensor | None  # [B,T,D]
    score_query: Tensor | None  # [B,J,D]
    mode: str  # "max" or "coattention"
    zero_padding: bool
    concat: bool
    need_weights: bool


class GatedGRU(NamedTuple):
    """Outputs: last state [B,H]; then states [B,T,H] if asked for."""

    input: Tensor  # [B,T,I]
    gate: Tensor  # [B,T], wide
    weight_ih: Tensor  # [KH,I], wide. K is 2 (reset, new) for "agru", else 3 (reset, update, new)
    weight_hh: Tensor  # [KH,H], wide
    bias_ih: Tensor | None  # [KH], wide
    bias_hh: Tensor | None  # [KH], wide
    mask: Tensor | None
    h0: Tensor | None  # [B,H], wide
    mode: str  # "dmn", "agru" or "augru"
    return_states: bool


class Recurrent(NamedTuple):
    """Outputs: states [B,T,NH] for N directions, last h [N,B,H]; then last c [N,B,H] for an LSTM."""

    input: Tensor  # [B,T,I]
    mask: Tensor | None
    h0: Tensor | None  # [N,B,H], wide, as are all below
    c0: Tensor | None  # [N,B,H]
    weight_ih: Tensor  # [KH,I], in torch's order of blocks
    weight_hh: Tensor  # [KH,H]
    bias_ih: Tensor | None  # [KH]
    bias_hh: Tensor | None  # [KH]
    reverse_weight_ih: Tensor | None  # None for one direction
    reverse_weight_hh: Tensor | None
    reverse_bias_ih: Tensor | None
    reverse_bias_hh: Tensor | None
    cell: str  # "gru" or "lstm"

    @property
    def bidirectional(self) -> bool:
        return self.reverse_weight_hh is not None


class EpisodicMemory(NamedTuple):
    """Outputs: the memory after each pass [B,P,H]; the gates' logits [B,P,T], -1e4 in the padding.

    DMN+ has no `bilinear`, and its update is a ReLU layer for each pass, on [memory; episode; question].
    """

    facts: Tensor  # [B,T,H]
    question: Tensor  # [B,H], wide, as are all below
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

    @property
    def variant(self) -> str:
        return "dmn+" if self.bilinear is None else "dmn"


class GateScores(NamedTuple):
    """Outputs: scores [B,T], -1e4 in the padding. The last three fields come together or not at all."""

    facts: Tensor  # [B,T,H], called c below
    question: Tensor  # [B,H], q; wide, as are all below
    memory: Tensor  # [B,H], m
    mask: Tensor | None
    weight_pairs: Tensor  # [G,4H], on c*q, c*m, |c-q|, |c-m|
    offset: Tensor  # [B,G]: the hidden layer's bias and its terms that no fact changes
    weight_out: Tensor  # [G]
    bias_out: Tensor  # [1]
    weight_facts: Tensor | None  # [G,H], on c
    weight_match: Tensor | None  # [G,2], on the dot products of c with the two keys
    match_keys: Tensor | None  # [B,2,H]


class MaskedAttention(NamedTuple):
    """Outputs: [B,heads,L,dv]; then the weights after dropout [B,heads,L,S] if needed."""

    query: Tensor  # [B,heads,L,d]
    key: Tensor  # [B,kv_heads,S,d]; query head h uses key head h // (heads // kv_heads)
    value: Tensor  # [B,kv_heads,S,dv]
    attn_mask: Tensor | None  # [B,heads,L,S], often expanded; bool or floating, wide
    key_mask: Tensor | None
    query_mask: Tensor | None
    seed: Tensor | None  # int64 [2], contiguous, each below 2**31; None without dropout
    dropout_p: float
    scale: float
    causal: str  # "none", "top_left" or "bottom_right"
    need_weights: bool
