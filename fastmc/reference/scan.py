"""The time loop that the recurrent references share."""

from collections.abc import Callable

import torch
from torch import Tensor


def scan(
    step: Callable[[Tensor, list[Tensor]], list[Tensor]],
    inputs: Tensor,
    keep: Tensor,
    state: list[Tensor],
    reverse: bool = False,
    reset: Tensor | None = None,
) -> tuple[Tensor, list[Tensor]]:
    """Run `step` over `inputs` [B,T,*]. Return the first state tensor at every step [B,T,H], and the final state.

    A step that `keep` [B,T] masks leaves the state unchanged, and its output is zeros. Where `reset` [B,T] marks a
    kept step, the state is cleared between that step and the previous one in the sequence, in either direction.
    """
    starts = [None] * keep.shape[1] if reset is None else reset.unsqueeze(2).unbind(1)
    steps = list(zip(inputs.unbind(1), keep.unsqueeze(2).unbind(1), starts, strict=True))
    if not steps:
        # One masked step puts every input in the autograd graph, so that each gets a gradient of zeros.
        all_masked = keep.new_zeros((keep.shape[0], 1))
        states, state = scan(step, inputs.sum(1, keepdim=True), all_masked, state)
        return states[:, :0], state
    history = []
    last_start = keep.new_zeros(())  # In reverse, the state is cleared after the step that starts a sequence.
    for current, active, start in reversed(steps) if reverse else steps:
        if start is not None:
            state = [torch.where(active & (last_start if reverse else start), 0, x) for x in state]
            last_start = torch.where(active, start, last_start)
        state = [torch.where(active, new, old) for new, old in zip(step(current, state), state, strict=True)]
        history.append(torch.where(active, state[0], 0))
    return torch.stack(history[::-1] if reverse else history, 1), state
