"""The calls: for each op, the record of checked and normalised arguments that a backend receives.

A call is built by keyword, and lists its tensors before its options. csrc/common/calls.h has the same lists, and a
native module loads only if they match. Add a new option at the end, with a default. Add a new tensor after the other
tensors, and make it optional. The last tensor field may be a tuple of tensors.

These rules hold for every call:

- All tensors are on one device. They may have any strides and alignment.
- The dtype of the first tensor is the call's dtype, which every output has too. In a half-precision call, each field
  that is marked "mixed" may be float32 instead, independently of the others.
- If a call's `autocast` field names a dtype, that is the call's dtype, and all its floating tensors are "mixed". The
  kernels then read float32 tensors directly, which avoids a cast of each input and of its gradient.
- A padding mask is None, or bool [B,T] with any pattern, or int64 lengths [B] whose range has not been checked.
- If `packed_batch` is above 0, the input is a PackedSequence with that many samples, sorted longest first. Each [B,T,*]
  tensor is then given as its packed rows [R,*], `batch_sizes` is the sequence's own CPU tensor, and there is no mask.
- Backward receives copies of the masks, `reset` and the offsets, because the caller may change the originals.
- The weight of a linear map may be a `FrozenWeight`, but only in a plain call on the CPU backend, without gradients.
- A window lets query i see the keys from i - left to i + right, counted from a diagonal. A side of -1 has no limit.
- Batch sizes and sequence lengths may be 0. Widths are at least 1.
"""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fastmc import cells
from fastmc.cells import CellWeights

BiAttentionMode = Literal["max", "coattention"]
GatedMode = Literal["dmn", "agru", "augru"]
MemoryVariant = Literal["dmn", "dmn+"]
Causal = Literal["none", "top_left", "bottom_right"]
Align = Literal["top_left", "bottom_right"]
Autocast = Literal["off", "float16", "bfloat16"]


class TrilinearSimilarity(NamedTuple):
    """The output is the scores [B,T,J]."""

    context: Tensor  # [B,T,D]
    query: Tensor  # [B,J,D]
    weight: Tensor  # [3D], mixed
    bias: Tensor | None  # [1], mixed
    autocast: Autocast = "off"


class BiAttention(NamedTuple):
    """The outputs are [B,T,4D] with `concat`, and otherwise c2q and q2c, each [B,T,D].

    With `need_weights`, the c2q weights [B,T,J] follow.
    """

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
    """The outputs are the last state [B,H] and then, with `return_states`, the states [B,T,H]."""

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

    @property
    def weights(self) -> CellWeights:
        return CellWeights(self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh)


class Recurrent(NamedTuple):
    """All the layers of a recurrent module with N directions.

    The outputs are the last layer's states in the form of `input`, and then each part of the last state, such as h and
    c, as [layers * N, B, *]. Unlike in other calls, lengths may be on the CPU while the input is not.
    """

    input: Tensor  # [B,T,I] with `batch_first`, else [T,B,I]
    mask: Tensor | None
    reset: Tensor | None  # bool [B,T]: a new sequence starts at this step, if it is kept
    batch_sizes: Tensor | None
    h0: Tensor | None  # [layers * N, B, *], mixed, as are all the floating tensors below
    c0: Tensor | None
    weights: tuple[Tensor, ...]  # in torch's order: by layer, then by direction
    cell: str
    packed_batch: int
    layers: int
    bidirectional: bool
    bias: bool
    proj_size: int  # 0 for no projection
    dropout: float  # between layers; 0 outside training
    is_training: bool
    batch_first: bool
    time_major: bool  # whether the states are time-major in memory even with `batch_first`
    may_round: bool = False  # whether autocast lets the products be in bfloat16, even if the results are float32

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def batch(self) -> int:
        return self.packed_batch or self.input.shape[0 if self.batch_first else 1]

    @property
    def hidden_size(self) -> int:
        return self.weights[1].shape[0] // cells.named(self.cell).gates

    @property
    def state_widths(self) -> list[int]:
        return [self.proj_size or self.hidden_size, self.hidden_size][: len(cells.named(self.cell).state)]

    def batch_major(self, x: Any) -> Any:
        """View a tensor that is in the form of `input` as [B,T,*]. None stays None."""
        return x if x is None or self.batch_first else x.transpose(0, 1)

    def cell_weights(self, layer: int, direction: int) -> tuple[CellWeights, Tensor | None]:
        """Return the weights of one cell, and its `weight_hr` if it has one."""
        count = len(self.weights) // (self.layers * self.directions)
        first = (layer * self.directions + direction) * count
        own = self.weights[first : first + count]
        return CellWeights(*own[: 4 if self.bias else 2]), own[-1] if self.proj_size else None


class RecurrentCell(NamedTuple):
    """One step of a cell. The outputs are the parts of the next state, each [B,H]."""

    input: Tensor  # [B,I]
    h0: Tensor | None  # [B,H], mixed, as are all the tensors below
    c0: Tensor | None
    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None
    bias_hh: Tensor | None
    cell: str

    @property
    def weights(self) -> CellWeights:
        return CellWeights(self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh)


class Scan(NamedTuple):
    """A traced cell, run over time. The outputs are the first part of the state at each step, and the last state."""

    state: Tensor  # [B,W]: the parts of the initial state, side by side
    mask: Tensor | None
    reset: Tensor | None
    operands: tuple[Tensor, ...]  # inputs [B,T,*], vectors [*] and weights [*,*], each in any of the fused dtypes
    program: str  # the cell's graph, from `Graph.serialised`
    steps: int
    reverse: bool


class CompiledScan(NamedTuple):
    """What the CPU's launcher makes of a `Scan`: see csrc/cpu/runtime/scan_code.h."""

    state: Tensor
    mask: Tensor | None
    reset: Tensor | None
    code: Tensor
    operands: tuple[Tensor, ...]
    steps: int
    reverse: bool


class EpisodicMemory(NamedTuple):
    """The outputs are the memory after each of P passes [B,P,H], and the gates' logits [B,P,T], -1e4 in the padding.

    DMN updates the memory with a GRU cell. DMN+ applies a linear layer and a ReLU to [memory; episode; question], with
    another layer for each pass, and has no `bilinear`, `update_weight_hh` or `update_bias_hh`.
    """

    facts: Tensor  # [B,T,H]
    question: Tensor  # [B,H], mixed, as are all the floating tensors below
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
    """The outputs are [B,heads,L,dv] and then, with `need_weights`, the weights after dropout [B,heads,L,S]."""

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
    """A whole `nn.MultiheadAttention` call on one input, without gradients. Its weights are mixed.

    The first output is shaped like `input`. With `need_weights`, the weights [B,heads,L,L] follow, or with
    `average_weights` their mean over the heads [B,L,L].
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
    time_major: bool  # whether the output is [L,B,E] in memory even with `batch_first`


class FrozenLinear(NamedTuple):
    """`F.linear` without gradients. The output is contiguous."""

    input: Tensor  # [*,I], with one to four dimensions
    weight: Tensor  # [O,I], mixed
    bias: Tensor | None  # [O], mixed


class EncoderLayer(NamedTuple):
    """A whole `TransformerEncoderLayer` in evaluation mode, without gradients. The output is contiguous."""

    input: Tensor  # contiguous [B,L,E] with `batch_first`, else [L,B,E]
    padding: Tensor | None  # bool [B,L], where True hides a key
    weights: tuple[Tensor, ...]  # mixed: the weight and bias of in_proj, out_proj, linear1, linear2, norm1 and norm2
    heads: int
    batch_first: bool
    is_causal: bool
    norm_first: bool
    is_gelu: bool  # The activation is otherwise a ReLU.
    first_eps: float
    second_eps: float
    skips_padding: bool  # whether the output is zeros in the padding


class VarlenAttn(NamedTuple):
    """Attention within concatenated samples. The output is [R,heads,dv].

    A sample's last query lines up with its last key. The offsets' values have not been checked. For the dropout mask, a
    weight's row index is head * R + the row of its query, and its column index counts from the sample's first key.
    """

    query: Tensor  # [R,heads,d]
    key: Tensor  # [K,kv_heads,d]; query head h uses key head h // (heads // kv_heads)
    value: Tensor  # [K,kv_heads,dv]
    cu_seq_q: Tensor  # int32 or int64 [B+1]: sample b has the rows from cu_seq_q[b] up to cu_seq_q[b+1]
    cu_seq_k: Tensor  # the same for the keys and values
    seed: Tensor | None  # as for MaskedAttention
    max_q: int  # an upper bound on a sample's queries, at most R
    max_k: int  # the same for its keys, at most K
    dropout_p: float
    scale: float
    window_left: int
    window_right: int


class Dropout(NamedTuple):
    """The output is residual + dropout(relu(input)) [R,W], where the residual and the ReLU are optional."""

    input: Tensor  # [R,W]
    residual: Tensor | None  # [R,W]
    seed: Tensor  # as for MaskedAttention, but always on the CPU
    dropout_p: float
    relu: bool


def dtype_of(call: Any) -> torch.dtype:
    """Return the call's dtype, which all its outputs have."""
    autocast = getattr(call, "autocast", "off")
    dtype: torch.dtype = call[0].dtype if autocast == "off" else getattr(torch, autocast)
    return dtype
