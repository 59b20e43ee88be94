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


def _updated(call: EpisodicMemory, index: int, memory: Tensor, episode: Tensor, question: Tensor) -> Tensor:
    if call.update_weight_hh is None:
        weight, bias = (x.chunk(call.passes)[index] for x in (call.update_weight_ih, call.update_bias_ih))
        return F.linear(torch.cat([memory, episode, question], 1), weight, bias).relu()
    cell = call.update_weight_ih, call.update_weight_hh, call.update_bias_ih, call.update_bias_hh
    return torch.gru_cell(episode, memory, *cell)


def _pass_by_pass(call: EpisodicMemory) -> list[Tensor]:
    facts, gru = call.facts, (call.weight_ih, call.weight_hh, call.bias_ih, call.bias_hh)
    valid, original = kept(call.mask, facts, "EpisodicMemory: mask"), call.bilinear is not None
    # Memories stay in the parameters' dtype, which may be wider than that of the facts.
    memory = question = call.question.to(call.out_weight.dtype)
    score, memories, logits = _scorer(call, question, valid), [], []
    for index in range(call.passes):
        scores = score(memory)
        gate = scores.sigmoid() if original else masked_softmax(scores, valid, 1)
        episode = gated_gru(facts, gate, *gru, mask=valid, mode="dmn" if original else "agru")
        memory = _updated(call, index, memory, episode.to(question.dtype), question)
        memories.append(memory)
        logits.append(scores)
    return [torch.stack(memories, 1).to(facts.dtype), torch.stack(logits, 1)]
