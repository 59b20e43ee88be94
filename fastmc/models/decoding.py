"""Greedy, sampled and beam decoding over any next-token function."""

from collections.abc import Callable

import torch
from torch import Tensor

Step = Callable[[Tensor], Tensor]  # the tokens so far [N,L] to the next one's logits [N,V]


def sample(
    step: Step, start: Tensor, end_id: int, max_length: int, temperature: float, generator: torch.Generator | None
) -> Tensor:
    """Extend `start` [B,1] until each row has `end_id`, after which it has zeros. Temperature 0 is greedy."""
    tokens, done = start, torch.zeros_like(start, dtype=torch.bool)
    for _ in range(max_length):
        logits = step(tokens).float()
        if temperature:
            scaled = (logits - logits.amax(1, keepdim=True)) / max(temperature, 1e-30)
            chosen = torch.multinomial(scaled.softmax(1), 1, generator=generator)
        else:
            chosen = logits.argmax(1, keepdim=True)
        tokens, done = torch.cat([tokens, chosen.masked_fill(done, 0)], 1), done | (chosen == end_id)
        if done.all():
            break
    return tokens[:, 1:]


def beam_search(
    step: Step, reorder: Callable[[Tensor], None], start: Tensor, end_id: int, max_length: int, beams: int
) -> Tensor:
    """The likeliest sequence found for each sample. `start` [B*beams,1] holds a sample's beams together."""
    tokens, done = start, torch.zeros_like(start, dtype=torch.bool)
    batch = len(start) // beams
    first_rows = torch.arange(batch, device=start.device)[:, None] * beams
    totals = torch.full((batch, beams), -torch.inf, device=start.device)
    totals[:, 0] = 0  # the beams start equal, so one stands for all
    for _ in range(max_length):
        scores = step(tokens).float().log_softmax(1).masked_fill(done, -torch.inf)
        scores[:, :1].masked_fill_(done, 0)  # a finished beam goes on with padding, at no cost
        totals, best = (totals.view(-1, 1) + scores).unflatten(0, (batch, beams)).flatten(1).topk(beams)
        parents, chosen = (first_rows + best // scores.shape[1]).flatten(), best.view(-1, 1) % scores.shape[1]
        tokens, done = torch.cat([tokens[parents], chosen], 1), done[parents] | (chosen == end_id)
        if done[::beams].all():  # totals only fall, so a finished leader stays ahead
            break
        reorder(parents)
    return tokens[::beams, 1:]
