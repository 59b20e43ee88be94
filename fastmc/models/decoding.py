"""Greedy, sampled and beam decoding over any next-token function."""

from collections.abc import Callable

import torch
from torch import Tensor

Step = Callable[[Tensor], Tensor]  # This maps the tokens so far [N,L] to the next token's logits [N,V].


def sample(
    step: Step, start: Tensor, end_id: int, max_length: int, temperature: float, generator: torch.Generator | None
) -> Tensor:
    """Extend `start` [B,1] until each row has `end_id`, and pad with zeros after it. A temperature of 0 is greedy."""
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
    """Return the most likely sequence that the search finds for each sample.

    In `start` [B*beams,1], a sample's beams are adjacent rows. After each step, `reorder` receives the row that each
    beam continues, so that the caller can rearrange its caches.
    """
    tokens, done = start, torch.zeros_like(start, dtype=torch.bool)
    batch = len(start) // beams
    first_rows = torch.arange(batch, device=start.device)[:, None] * beams
    beam_scores = torch.full((batch, beams), -torch.inf, device=start.device)
    beam_scores[:, 0] = 0  # The beams start out identical, so only the first is extended.
    for _ in range(max_length):
        scores = step(tokens).float().log_softmax(1).masked_fill(done, -torch.inf)
        scores[:, :1].masked_fill_(done, 0)  # A finished beam continues with padding, at no cost.
        beam_scores, best = (beam_scores.view(-1, 1) + scores).unflatten(0, (batch, beams)).flatten(1).topk(beams)
        parents, chosen = (first_rows + best // scores.shape[1]).flatten(), best.view(-1, 1) % scores.shape[1]
        tokens, done = torch.cat([tokens[parents], chosen], 1), done[parents] | (chosen == end_id)
        if done[::beams].all():  # Log-probabilities only fall, so no beam can overtake a finished best one.
            break
        reorder(parents)
    return tokens[::beams, 1:]
