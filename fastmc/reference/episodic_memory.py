"""The Dynamic Memory Network's passes over the facts.

The memory starts as the question. In each pass, a two-layer network scores every fact against the question and the
memory, a gated GRU reads the facts under those gates to give an episode, and the episode updates the memory. DMN has
sigmoid gates and updates with a GRU cell. DMN+ has softmax gates and updates with a ReLU layer for each pass.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmc.reference.gate_scores import PADDING_SCORE
from fastmc.reference.gated_gru import gated_gru
from fastmc.reference.masks import kept, masked_softmax


def features(facts: Tensor, question: Tensor, memory: Tensor, bilinear: Tensor | None) -> Tensor:
    """Concatenate the inputs of the network that scores the facts. DMN+ has no `bilinear`, and uses only the pairs."""
    question, memory = (x.unsqueeze(1).expand_as(facts) for x in (question, memory))
    pairs = [facts * question, facts * memory, (facts - question).abs(), (facts - memory).abs()]
    if bilinear is None:
        return torch.cat(pairs, 2)
    mapped = facts @ bilinear
    matches = [(mapped * x).sum(2, keepdim=True) for x in (question, memory)]
    return torch.cat([facts, memory, question, *pairs, *matches], 2)


def episodic_memory(
    facts: Tensor,
    question: Tensor,
    mask: Tensor | None,
    gate_weight: Tensor,
    gate_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    bilinear: Tensor | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor,
    bias_hh: Tensor,
    update_weight_ih: Tensor,
    update_weight_hh: Tensor | None,
    update_bias_ih: Tensor,
    update_bias_hh: Tensor | None,
    passes: int,
    variant: str,
) -> list[Tensor]:
    keep = kept(mask, facts, "EpisodicMemory: mask")
    facts, gru = torch.where(keep.unsqueeze(2), facts, 0), (weight_ih, weight_hh, bias_ih, bias_hh)
    memory, memories, logits = question, [], []
    for index in range(passes):
        hidden = F.linear(features(facts, question, memory, bilinear), gate_weight, gate_bias).tanh()
        scores = torch.where(keep, F.linear(hidden, out_weight, out_bias).squeeze(2), PADDING_SCORE)
        if variant == "dmn+":
            [episode] = gated_gru(facts, masked_softmax(scores, keep, 1), *gru, keep, None, "agru", False)
            layer = update_weight_ih.chunk(passes)[index], update_bias_ih.chunk(passes)[index]
            memory = F.linear(torch.cat([memory, episode, question], 1), *layer).relu()
        else:
            [episode] = gated_gru(facts, scores.sigmoid(), *gru, keep, None, "dmn", False)
            assert update_weight_hh is not None
            cell = update_weight_ih, update_weight_hh, update_bias_ih, update_bias_hh
            step = episode.unsqueeze(1)  # One step of the gated GRU with a gate of 1 is a plain GRU cell.
            [memory] = gated_gru(step, torch.ones_like(step[..., 0]), *cell, None, memory, "dmn", False)
        memories.append(memory)
        logits.append(scores)
    return [torch.stack(memories, 1), torch.stack(logits, 1)]
