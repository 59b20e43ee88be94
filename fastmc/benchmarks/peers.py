"""Each op as a careful PyTorch user would write it, and the naive forms that get copied instead."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from fastmc.nn import EpisodicMemory

Step = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, str], Tensor]


def similarity(context: Tensor, query: Tensor, weight: Tensor) -> Tensor:
    on_context, on_query, on_product = weight.view(3, -1)
    scaled_query = torch.addcmul(on_context, query, on_product)
    return torch.baddbmm((query @ on_query).unsqueeze(1), context, scaled_query.transpose(1, 2))


def tiled_similarity(context: Tensor, query: Tensor, weight: Tensor) -> Tensor:
    rows, columns = torch.broadcast_tensors(context.unsqueeze(2), query.unsqueeze(1))
    return torch.cat([rows, columns, rows * columns], 3) @ weight


def bi_attention(context: Tensor, query: Tensor, weight: Tensor, rows: Tensor, columns: Tensor, mode: str) -> Tensor:
    scores, lowest = similarity(context, query, weight), torch.finfo(context.dtype).min
    over_query = torch.where(columns.unsqueeze(1), scores, lowest)
    weights = over_query.softmax(2)
    c2q = weights @ query
    over_context = over_query.max(2, keepdim=True).values if mode == "max" else scores
    q2c = torch.where(rows.unsqueeze(2), over_context, lowest).softmax(1).transpose(1, 2) @ context
    return torch.cat([context, c2q, context * c2q, context * (q2c if mode == "max" else weights @ q2c)], 2)


def attention(query: Tensor, key: Tensor, value: Tensor, allowed: Tensor, dropout: float) -> Tensor:
    scores = torch.where(allowed, (query * query.shape[3] ** -0.5) @ key.mT, torch.finfo(query.dtype).min)
    return F.dropout(scores.softmax(3), dropout) @ value


def gru_step(projected: Tensor, gate: Tensor, state: Tensor, weight: Tensor, bias: Tensor, mode: str) -> Tensor:
    sizes = [len(weight) - state.shape[1], state.shape[1]]
    input_gates, input_new = projected.split(sizes, 1)
    state_gates, state_new = torch.addmm(bias, state, weight.T).split(sizes, 1)
    reset = (input_gates + state_gates).sigmoid()
    if mode != "agru":
        reset, update = reset.chunk(2, 1)
        gate = gate * (update if mode == "augru" else 1 - update)
    return state.lerp(torch.addcmul(input_new, reset, state_new).tanh(), gate)


def padded_gru(step: Step, input: Tensor, gate: Tensor, valid: Tensor, cell: Any, mode: str) -> Tensor:
    """A loop over all the steps. The input is projected once, and a gate of 0 makes the padding harmless."""
    state = input.new_zeros(len(input), cell.hidden_size)
    projections, gates = F.linear(input, cell.weight_ih, cell.bias_ih), (gate * valid).unsqueeze(2)
    for projected, share in zip(projections.unbind(1), gates.unbind(1), strict=True):
        state = step(projected, share, state, cell.weight_hh, cell.bias_hh, mode)
    return state


def grucell_loop(input: Tensor, gate: Tensor, valid: Tensor, cell: torch.nn.GRUCell) -> Tensor:
    state = input.new_zeros(len(input), cell.hidden_size)
    for t in range(input.shape[1]):
        share = (gate[:, t] * valid[:, t]).unsqueeze(1)
        state = share * cell(input[:, t], state) + (1 - share) * state
    return state


class Ragged:
    """The valid steps of a padded batch in time-major order, gathered with one index_select."""

    def __init__(self, lengths: Tensor, steps: int, device: torch.device) -> None:
        places = torch.arange(len(lengths) * steps, device=device).view(-1, steps)
        packed: Any = pack_padded_sequence(places, lengths, batch_first=True, enforce_sorted=False)
        self.places, self.restore, self.counts = packed.data, packed.unsorted_indices, packed.batch_sizes.tolist()
        self.samples = self.places // steps

    def gather(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self.places)

    def scan(self, projections: Tensor, gates: Tensor, cell: Any, mode: str) -> Tensor:
        state = projections.new_zeros(self.counts[0], cell.hidden_size)
        ended: list[Tensor] = []
        for count, projected, share in zip(
            self.counts, projections.split(self.counts), gates.split(self.counts), strict=True
        ):
            if count < len(state):
                state, rest = state.tensor_split([count])
                ended.insert(0, rest)
            state = gru_step(projected, share, state, cell.weight_hh, cell.bias_hh, mode)
        return torch.cat([state, *ended]).index_select(0, self.restore)


def packed_gru(input: Tensor, gate: Tensor, lengths: Tensor, cell: Any, mode: str) -> Tensor:
    ragged = Ragged(lengths, input.shape[1], input.device)
    projections = F.linear(ragged.gather(input), cell.weight_ih, cell.bias_ih)
    return ragged.scan(projections, ragged.gather(gate).unsqueeze(1), cell, mode)


def episodic_memory(module: EpisodicMemory, facts: Tensor, question: Tensor, lengths: Tensor) -> Tensor:
    """Every pass's memory. Padding is skipped, and terms that are the same in every pass are computed once."""
    ragged, size, cell = Ragged(lengths, facts.shape[1], facts.device), module.hidden_size, module.episode
    rows, original = ragged.gather(facts), module.variant == "dmn"
    projections = F.linear(rows, cell.weight_ih, cell.bias_ih)
    fixed: Tensor = module.gate_hidden.bias
    if original:  # the columns are c, m, q, c*q, c*m, |c-q|, |c-m|, cWq, cWm
        blocks, mapped = module.gate_hidden.weight.split([size] * 7 + [1, 1], 1), rows @ module.bilinear
        fixed, on_question, on_memory = (
            F.linear(rows, blocks[0], fixed),
            (*blocks[3::2], blocks[2]),
            (*blocks[4::2], blocks[1]),
        )
    else:
        blocks = module.gate_hidden.weight.split(size, 1)
        on_question, on_memory = blocks[0::2], blocks[1::2]

    def add_features(total: Tensor, probe: Tensor, weights: Sequence[Tensor]) -> Tensor:
        spread = probe.index_select(0, ragged.samples)
        total = total.addmm(rows * spread, weights[0].T).addmm((rows - spread).abs(), weights[1].T)
        if not original:
            return total
        total = total.addmm((mapped * spread).sum(1, keepdim=True), weights[2].T)
        return total + F.linear(probe, weights[3]).index_select(0, ragged.samples)

    fixed, memories = add_features(fixed, question, on_question), [question]
    for index in range(module.passes):
        scores = module.gate_out(add_features(fixed, memories[-1], on_memory).tanh())
        if isinstance(module.update, torch.nn.ModuleList):
            padded = scores.new_full((facts.shape[0] * facts.shape[1], 1), -torch.inf).index_copy(
                0, ragged.places, scores
            )
            episode = ragged.scan(projections, ragged.gather(padded.view(len(facts), -1, 1).softmax(1)), cell, "agru")
            memories.append(module.update[index](torch.cat([memories[-1], episode, question], 1)).relu())
        else:
            memories.append(module.update(ragged.scan(projections, scores.sigmoid(), cell, "dmn"), memories[-1]))
    return torch.stack(memories[1:], 1)


def packed_layer(layer: torch.nn.RNNBase, input: Tensor, lengths: Tensor) -> tuple[Tensor, Any]:
    """Stock `layer` on packed input, with its states padded again."""
    states: PackedSequence
    states, last = layer(pack_padded_sequence(input, lengths, batch_first=True, enforce_sorted=False))
    return pad_packed_sequence(states, batch_first=True, total_length=input.shape[1])[0], last
