"""The episodic memory as a loop over its passes.

The gate's first layer is computed as a sum of one product for each feature, so the features are never concatenated.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmc.backends.calls import EpisodicMemory, GatedGRU
from fastmc.backends.stock.dtypes import in_one_dtype
from fastmc.backends.stock.gated_gru import gated_gru
from fastmc.backends.stock.padding import flags, softmax, zeroed
from fastmc.reference.episodic_memory import PADDING_SCORE, update_memory


def _hidden_layer(call: EpisodicMemory, facts: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a function from the memory to the gate's hidden layer [B,T,H]. Terms without the memory are computed once.

    For a fact c, the memory m and the question q, the weight's blocks belong to the features c, m, q, c*q, c*m, |c-q|,
    |c-m|, c.Wq and c.Wm, in that order. DMN+ has only the four from c*q to |c-m|.
    """
    size = int(facts.shape[2])
    blocks = call.gate_weight.split(size, 1)
    original = call.variant == "dmn"
    products, distances = (blocks[3:5], blocks[5:7]) if original else (blocks[:2], blocks[2:])

    def terms(vector: Tensor, index: int) -> Tensor:
        """Sum the terms that involve `vector`, which is the question (index 0) or the memory (index 1)."""
        vector = vector.unsqueeze(1)
        total = F.linear(facts * vector, products[index]) + F.linear((facts - vector).abs(), distances[index])
        if not original:
            return total
        assert call.bilinear is not None
        match = facts.bmm(F.linear(vector, call.bilinear).transpose(1, 2))
        return torch.addcmul(total + F.linear(vector, blocks[2 - index]), match, call.gate_weight[:, 7 * size + index])

    fixed = terms(call.question, 0) + (F.linear(facts, blocks[0], call.gate_bias) if original else call.gate_bias)
    return lambda memory: (fixed + terms(memory, 1)).tanh()


def episodic_memory(call: EpisodicMemory, run_episode: Callable[[GatedGRU], list[Tensor]] = gated_gru) -> list[Tensor]:
    """Run all the passes. An exporter passes its own `run_episode`, which it can record."""
    original = call.variant == "dmn"
    call = in_one_dtype(call)
    keep = flags(call.mask, call.facts, "EpisodicMemory: mask")
    facts = zeroed(call.facts, None if keep is None else keep.unsqueeze(2))
    hidden_layer, memory, memories, logits = _hidden_layer(call, facts), call.question, [], []
    for index in range(call.passes):
        scores = F.linear(hidden_layer(memory), call.out_weight, call.out_bias).squeeze(2)
        episode_call = GatedGRU(
            input=facts,
            gate=zeroed(scores.sigmoid(), keep) if original else softmax(scores, keep, 1),
            weight_ih=call.weight_ih,
            weight_hh=call.weight_hh,
            bias_ih=call.bias_ih,
            bias_hh=call.bias_hh,
            mask=None,  # The padding's facts and gates are already zeros.
            h0=None,
            batch_sizes=None,
            mode="dmn" if original else "agru",
            return_states=False,
        )
        memory = update_memory(call, index, memory, run_episode(episode_call)[0])
        memories.append(memory)
        logits.append(scores if keep is None else torch.where(keep, scores, PADDING_SCORE))
    return [torch.stack(memories, 1), torch.stack(logits, 1)]
