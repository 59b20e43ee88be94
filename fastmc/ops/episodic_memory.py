"""`episodic_memory`, the op inside `nn.EpisodicMemory`, which checks its arguments.

On a CPU one kernel takes all the passes. A GPU takes them one at a time, with `gate_scores` and `gated_gru`.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmc import backends
from fastmc.backends.calls import EpisodicMemory, GateScores
from fastmc.ops.fused import FusedOp
from fastmc.ops.gate_scores import gate_scores
from fastmc.ops.gated_gru import gated_gru
from fastmc.reference.masks import kept, masked_softmax


def _shapes(call: EpisodicMemory) -> list[tuple[int, ...]]:
    batch, length, size = call.facts.shape
    return [(batch, call.passes, size), (batch, call.passes, length)]


_OP = FusedOp("episodic_memory", EpisodicMemory, _shapes)


def episodic_memory(call: EpisodicMemory) -> Sequence[Tensor]:
    if call.facts.is_cpu and backends.requested() != "triton":
        return _OP(call, call.facts.shape[2])
    return _pass_by_pass(call)


def _scorer(call: EpisodicMemory, question: Tensor, valid: Tensor) -> Callable[[Tensor], Tensor]:
    """A function from the memory to the facts' scores, with what no pass changes worked out once."""
    facts, bilinear, output_layer = call.facts, call.bilinear, (call.out_weight.squeeze(0), call.out_bias)
    batch, _, size = facts.shape
    if bilinear is None:
        rest = call.gate_weight, call.gate_bias.expand(batch, size), *output_layer, None, None, None
        return lambda memory: gate_scores(GateScores(facts, question, memory, valid, *rest))

    # The features are c, m, q, the four pairs, c.Wq and c.Wm. Those of m and q are one row per story.
    on_facts, on_memory, on_question, on_pairs, on_match = call.gate_weight.split([size, size, size, 4 * size, 2], 1)
    question_offset, question_key = F.linear(question, on_question, call.gate_bias), F.linear(question, bilinear)

    def score(memory: Tensor) -> Tensor:
        offset = torch.addmm(question_offset, memory, on_memory.T)
        keys = torch.stack([question_key, F.linear(memory, bilinear)], 1)
        rest = on_pairs, offset, *output_layer, on_facts, on_match, keys
        return gate_scores(GateScores(facts, question, memory, valid, *rest))

    return score


def _pass_by_pass(call: EpisodicMemory) -> list[Tensor]:
    facts, gru = call.facts, (call.weight_ih, call.weight_hh, call.bias_ih, call.bias_hh)
    valid = kept(call.mask, facts, "EpisodicMemory: mask")
    # Memories stay in the parameters' dtype, which may be wider than that of the facts.
    memory = question = call.question.to(call.out_weight.dtype)
    score, memories, logits = _scorer(call, question, valid), [], []
    if call.update_weight_hh is None:
        for weight, bias in zip(
            *(x.chunk(call.passes) for x in (call.update_weight_ih, call.update_bias_ih)), strict=True
        ):
            logits.append(score(memory))
            episode = gated_gru(facts, masked_softmax(logits[-1], valid, 1), *gru, mask=valid, mode="agru")
            memory = F.linear(torch.cat([memory, episode.to(question.dtype), question], 1), weight, bias).relu()
            memories.append(memory)
    else:
        cell = call.update_weight_ih, call.update_weight_hh, call.update_bias_ih, call.update_bias_hh
        for _ in range(call.passes):
            logits.append(score(memory))
            episode = gated_gru(facts, logits[-1].sigmoid(), *gru, mask=valid, mode="dmn")
            memory = torch.gru_cell(episode.to(question.dtype), memory, *cell)
            memories.append(memory)
    return [torch.stack(memories, 1).to(facts.dtype), torch.stack(logits, 1)]
