"""The Dynamic Memory Network's passes over the facts.

The memory starts as the question. In each pass, a two-layer network scores every fact against the question and the
memory, a gated GRU reads the facts under those gates to give an episode, and the episode updates the memory. DMN has
sigmoid gates and updates with a GRU cell. DMN+ has softmax gates and updates with a ReLU layer for each pass.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmc import cells
from fastmc.backends.calls import EpisodicMemory
from fastmc.cells import CellWeights
from fastmc.cells.loop import run_cell
from fastmc.reference.masks import kept, masked_softmax

PADDING_SCORE = -1e4  # This stands for -inf, which would make a loss on the gates infinite.


def features(facts: Tensor, question: Tensor, memory: Tensor, bilinear: Tensor | None) -> Tensor:
    """Concatenate the inputs of the network that scores the facts. DMN+ has no `bilinear`, and uses only the pairs."""
    question, memory = (x.unsqueeze(1).expand_as(facts) for x in (question, memory))
    pairs = [facts * question, facts * memory, (facts - question).abs(), (facts - memory).abs()]
    if bilinear is None:
        return torch.cat(pairs, 2)
    mapped = facts @ bilinear
    matches = [(mapped * x).sum(2, keepdim=True) for x in (question, memory)]
    return torch.cat([facts, memory, question, *pairs, *matches], 2)


def update_memory(call: EpisodicMemory, index: int, memory: Tensor, episode: Tensor) -> Tensor:
    if call.update_weight_hh is None:
        weight, bias = (x.chunk(call.passes)[index] for x in (call.update_weight_ih, call.update_bias_ih))
        return F.linear(torch.cat([memory, episode, call.question], 1), weight, bias).relu()
    weights = CellWeights(call.update_weight_ih, call.update_weight_hh, call.update_bias_ih, call.update_bias_hh)
    return cells.named("gru").apply(weights, episode, [memory])[0]


def episodic_memory(call: EpisodicMemory) -> list[Tensor]:
    keep, is_dmn = kept(call.mask, call.facts, "EpisodicMemory: mask"), call.variant == "dmn"
    facts, cell = torch.where(keep.unsqueeze(2), call.facts, 0), cells.named("dmn" if is_dmn else "agru")
    weights = CellWeights(call.weight_ih, call.weight_hh, call.bias_ih, call.bias_hh)
    memory, memories, logits = call.question, [], []
    for index in range(call.passes):
        hidden = F.linear(
            features(facts, call.question, memory, call.bilinear), call.gate_weight, call.gate_bias
        ).tanh()
        scores = torch.where(keep, F.linear(hidden, call.out_weight, call.out_bias).squeeze(2), PADDING_SCORE)
        gate = scores.sigmoid() if is_dmn else masked_softmax(scores, keep, 1)
        _, [episode] = run_cell(cell, weights, facts, [torch.zeros_like(memory)], gate=gate, keep=keep)
        memory = update_memory(call, index, memory, episode)
        memories.append(memory)
        logits.append(scores)
    return [torch.stack(memories, 1), torch.stack(logits, 1)]
