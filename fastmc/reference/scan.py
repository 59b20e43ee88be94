"""The time loop that the recurrent references share."""

from collections.abc import Callable

import torch
from torch import Tensor


def scan(
    step: Callable[[Tensor, list[Tensor]], list[Tensor]],
    inputs: Tensor,
    valid: Tensor,
    state: list[Tensor],
    reverse: bool = False,
    reset: Tensor | None = None,
) -> tuple[Tensor, list[Tensor]]:
    """Run `step` over `inputs` [B,T,*]: the first state tensor at each step, and the final state.

    A padded step leaves the state alone and shows as zeros. Where `reset` [B,T] marks a kept step, the state is
    cleared between that step and the one before it in the sequence.
    """
    starts = [None] * valid.shape[1] if reset is None else reset.unsqueeze(2).unbind(1)
    steps = list(zip(inputs.unbind(1), valid.unsqueeze(2).unbind(1), starts, strict=True))
    if not steps:
        # One step on nothing keeps every input in the graph, so each gets a zero gradient.
        nowhere = valid.new_zeros((valid.shape[0], 1))
        states, state = scan(step, inputs.sum(1, keepdim=True), nowhere, state)
        return states[:, :0], state
    history, last_start = [], valid.new_zeros(())  # whether the latest kept step was the start of a sequence
    for current, active, start in reversed(steps) if reverse else steps:
        if start is not None:
            state = [torch.where(active & (last_start if reverse else start), 0, x) for x in state]
            last_start = torch.where(active, start, last_start)
        state = [torch.where(active, new, old) for new, old in zip(step(current, state), state, strict=True)]
        history.append(torch.where(active, state[0], 0))
    return torch.stack(history[::-1] if reverse else history, 1), state
