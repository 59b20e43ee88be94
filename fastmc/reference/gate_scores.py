"""The episodic memory's score for each fact, before the sigmoid or softmax.

`episodic_memory` includes this work. The separate op remains because graphs exported by release 0.1.0 call it.
"""

import torch
from torch import Tensor

from fastmc.reference.masks import kept

PADDING_SCORE = -1e4  # This stands for -inf, which would make a loss on the gates infinite.


def gate_scores(
    facts: Tensor,
    question: Tensor,
    memory: Tensor,
    mask: Tensor | None,
    weight_pairs: Tensor,
    offset: Tensor,
    weight_out: Tensor,
    bias_out: Tensor,
    weight_facts: Tensor | None,
    weight_match: Tensor | None,
    match_keys: Tensor | None,
) -> list[Tensor]:
    keep = kept(mask, facts, "EpisodicMemory: mask")
    facts, question, memory = torch.where(keep.unsqueeze(2), facts, 0), question.unsqueeze(1), memory.unsqueeze(1)
    pairs = [facts * question, facts * memory, (facts - question).abs(), (facts - memory).abs()]
    hidden = offset.unsqueeze(1)
    for feature, weight in zip(pairs, weight_pairs.chunk(4, 1), strict=True):
        hidden = hidden + feature @ weight.T
    if weight_facts is not None and weight_match is not None and match_keys is not None:
        hidden = hidden + facts @ weight_facts.T + facts @ match_keys.mT @ weight_match.T
    return [torch.where(keep, hidden.tanh() @ weight_out + bias_out, PADDING_SCORE)]
