"""What stored graphs need: the schemas of the registered ops as they were released, and the ops that have retired.

Graphs that `torch.export` has stored pass arguments by position, so these lists must never change. `registration.py`
puts an op's released fields first, then `backend` and `training`, and then each newer field with a default. An op that
is not listed here has all its fields first, and must be added here when it is released.

A stored graph also picks an op's results by index, so a launcher must never save fewer tensors than it did in a
release.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmc.reference.episodic_memory import PADDING_SCORE
from fastmc.reference.masks import kept

library = torch.library.Library("fastmc", "FRAGMENT")

FIELDS = {
    "trilinear_similarity": "context query weight bias",
    "bi_attention": (
        "context query weight context_mask query_mask score_context score_query mode zero_padding concat need_weights"
    ),
    "gated_gru": "input gate weight_ih weight_hh bias_ih bias_hh mask h0 mode return_states",
    "episodic_memory": (
        "facts question mask gate_weight gate_bias out_weight out_bias bilinear weight_ih weight_hh bias_ih bias_hh "
        "update_weight_ih update_weight_hh update_bias_ih update_bias_hh passes"
    ),
    "masked_attention": "query key value attn_mask key_mask query_mask seed dropout_p scale causal need_weights",
    "dropout": "input residual seed dropout_p relu",
    "varlen_attn": "query key value cu_seq_q cu_seq_k seed max_q max_k dropout_p scale window_left window_right",
    "recurrent": (
        "input mask reset batch_sizes h0 c0 weights cell packed_batch layers bidirectional bias proj_size dropout "
        "is_training batch_first time_major may_round"
    ),
    "recurrent_cell": "input h0 c0 weight_ih weight_hh bias_ih bias_hh cell",
}

# These fields of a call are not in its schema. Each is inferred from whether an optional tensor is present.
IMPLIED: dict[str, dict[str, Callable[[Mapping[str, Any]], Any]]] = {
    "episodic_memory": {"variant": lambda fields: "dmn+" if fields["bilinear"] is None else "dmn"},
}
# A retired op keeps its name, so the op that replaces it is registered under another.
RENAMED = {"recurrent": "recurrent_stack"}


# A retired op returns as many saved tensors as its kernel did. The graph expects them, but never reads them.


def _one_layer(input: Tensor, mask: Any, h0: Any, c0: Any, *rest: Any) -> list[Tensor]:
    """Up to 0.2.0, a recurrent module was exported as one call of this op for each layer."""
    cell, backend, training = rest[8:11]
    reset, batch_sizes, packed_batch = rest[11:] + (None, None, 0)[len(rest) - 11 :]  # Defaults are not passed.
    weights, has_bias = [x for x in rest[:8] if x is not None], rest[2] is not None
    is_time_major = input.dim() == 3 and 0 < input.stride(0) < input.stride(1)
    options = cell, packed_batch, 1, rest[4] is not None, has_bias, 0, 0.0, training, True, is_time_major, False
    results = torch.ops.fastmc.recurrent_stack(
        input, mask, reset, batch_sizes, h0, c0, weights, *options, backend, training
    )
    return list(results)


library.define(
    "recurrent(Tensor input, Tensor? mask, Tensor? h0, Tensor? c0, Tensor weight_ih, Tensor weight_hh, "
    "Tensor? bias_ih, Tensor? bias_hh, Tensor? reverse_weight_ih, Tensor? reverse_weight_hh, Tensor? reverse_bias_ih, "
    "Tensor? reverse_bias_hh, str cell, str backend, bool training, Tensor? reset=None, Tensor? batch_sizes=None, "
    "int packed_batch=0) -> Tensor[]"
)
library.impl("recurrent", _one_layer, "CompositeImplicitAutograd")


def _gate_scores(facts: Tensor, *rest: Any) -> list[Tensor]:
    """An `nn.EpisodicMemory` that 0.1.0 exported on a GPU calls this op for each pass, to score the facts."""
    widened = [x.float() if isinstance(x, Tensor) and x.is_floating_point() else x for x in (facts, *rest)]
    c, q, m, mask, on_pairs, offset, weight_out, bias_out, on_facts, on_match, match_keys, _, training = widened
    keep = kept(mask, c, "EpisodicMemory: mask")
    c, q, m = torch.where(keep.unsqueeze(2), c, 0), q.unsqueeze(1), m.unsqueeze(1)
    with torch.autocast(facts.device.type, enabled=False):
        hidden = offset.unsqueeze(1) + F.linear(torch.cat([c * q, c * m, (c - q).abs(), (c - m).abs()], 2), on_pairs)
        if match_keys is not None:
            hidden = hidden + F.linear(c, on_facts) + F.linear(c @ match_keys.mT, on_match)
        scores = torch.where(keep, hidden.tanh() @ weight_out + bias_out, PADDING_SCORE)
    saved_count = (1 if match_keys is None else 3) if training else 0
    return [scores.to(facts.dtype), *(facts.new_empty(0) for _ in range(saved_count))]


library.define(
    "gate_scores(Tensor facts, Tensor question, Tensor memory, Tensor? mask, Tensor weight_pairs, Tensor offset, "
    "Tensor weight_out, Tensor bias_out, Tensor? weight_facts, Tensor? weight_match, Tensor? match_keys, "
    "str backend, bool training) -> Tensor[]"
)
library.impl("gate_scores", _gate_scores, "CompositeImplicitAutograd")
