"""The schemas of the registered ops as they were first released.

Graphs that `torch.export` has stored pass arguments by position, so these lists must never change. `registration.py`
puts an op's released fields first, then `backend` and `training`, and then each newer field with a default. An op that
is not listed here has all its fields first, and must be added here when it is released.

A stored graph also picks an op's results by index, so a launcher must never save fewer tensors than it did in a
release.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fastmc import reference

library = torch.library.Library("fastmc", "FRAGMENT")

FIELDS = {
    "trilinear_similarity": "context query weight bias",
    "bi_attention": (
        "context query weight context_mask query_mask score_context score_query mode zero_padding concat need_weights"
    ),
    "gated_gru": "input gate weight_ih weight_hh bias_ih bias_hh mask h0 mode return_states",
    "recurrent": (
        "input mask h0 c0 weight_ih weight_hh bias_ih bias_hh "
        "reverse_weight_ih reverse_weight_hh reverse_bias_ih reverse_bias_hh cell"
    ),
    "episodic_memory": (
        "facts question mask gate_weight gate_bias out_weight out_bias bilinear weight_ih weight_hh bias_ih bias_hh "
        "update_weight_ih update_weight_hh update_bias_ih update_bias_hh passes"
    ),
    "masked_attention": "query key value attn_mask key_mask query_mask seed dropout_p scale causal need_weights",
    "dropout": "input residual seed dropout_p relu",
    "varlen_attn": "query key value cu_seq_q cu_seq_k seed max_q max_k dropout_p scale window_left window_right",
}

# These fields of a call are not in its schema. Each is inferred from whether an optional tensor is present.
IMPLIED: dict[str, dict[str, Callable[[Mapping[str, Any]], Any]]] = {
    "recurrent": {"bidirectional": lambda fields: fields["reverse_weight_hh"] is not None},
    "episodic_memory": {"variant": lambda fields: "dmn+" if fields["bilinear"] is None else "dmn"},
}


def _gate_scores(*arguments: Any) -> list[Tensor]:
    """Implement an op that only stored graphs use, by running the reference.

    An `nn.EpisodicMemory` that release 0.1.0 exported on a GPU calls this op once for each pass.
    """
    *tensors, _backend, training = arguments
    facts, match_keys = tensors[0], tensors[-1]
    with torch.autocast(facts.device.type, enabled=False):
        [scores] = reference.gate_scores(
            *(x.float() if x is not None and x.is_floating_point() else x for x in tensors)
        )
    # The graph expects as many saved tensors as the kernel returned then, but never reads them.
    saved_count = (1 if match_keys is None else 3) if training else 0
    return [scores.to(facts.dtype), *(facts.new_empty(0) for _ in range(saved_count))]


library.define(
    "gate_scores(Tensor facts, Tensor question, Tensor memory, Tensor? mask, Tensor weight_pairs, Tensor offset, "
    "Tensor weight_out, Tensor bias_out, Tensor? weight_facts, Tensor? weight_match, Tensor? match_keys, "
    "str backend, bool training) -> Tensor[]"
)
library.impl("gate_scores", _gate_scores, "CompositeImplicitAutograd")
