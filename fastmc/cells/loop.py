"""The time loop in plain PyTorch, which defines what every recurrence computes."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmc.cells.record import Cell, CellWeights


def loop(
    step: Callable[[Sequence[Tensor], list[Tensor]], list[Tensor]],
    inputs: Sequence[Tensor],
    state: list[Tensor],
    keep: Tensor | None = None,
    reset: Tensor | None = None,
    reverse: bool = False,
) -> tuple[Tensor, list[Tensor]]:
    """Run `state = step(inputs at t, state)` over `inputs` [B,T,*]. Return the first state at each step, and the last.

    A step that `keep` [B,T] masks leaves the state unchanged, and its output is zeros. Where `reset` [B,T] marks a
    kept step, the state is cleared between that step and the previous one in the sequence, in either direction.
    """
    batch, length = inputs[0].shape[:2]
    if length == 0:
        # One masked step puts every input in the autograd graph, so that each gets a gradient of zeros.
        one_step = [x.sum(1, keepdim=True, dtype=x.dtype) for x in inputs]
        states, state = loop(step, one_step, state, inputs[0].new_zeros((batch, 1), dtype=torch.bool))
        return states[:, :0], state
    flags = [[None] * length if x is None else x.unsqueeze(2).unbind(1) for x in (keep, reset)]
    steps = list(zip(zip(*(x.unbind(1) for x in inputs), strict=True), *flags, strict=True))
    history = []
    last_start = inputs[0].new_zeros((), dtype=torch.bool)  # In reverse, a reset takes effect after its step.
    for current, active, start in reversed(steps) if reverse else steps:
        before = state
        if start is not None:
            before = [torch.where(last_start if reverse else start, 0, x) for x in state]
            last_start = start if active is None else torch.where(active, start, last_start)
        after = step(current, before)
        state = after if active is None else [torch.where(active, *pair) for pair in zip(after, state, strict=True)]
        history.append(state[0] if active is None else torch.where(active, state[0], 0))
    return torch.stack(history[::-1] if reverse else history, 1), state


def run_cell(
    cell: Cell,
    weights: CellWeights,
    input: Tensor,
    state: list[Tensor],
    *,
    gate: Tensor | None = None,
    weight_hr: Tensor | None = None,
    keep: Tensor | None = None,
    reset: Tensor | None = None,
    reverse: bool = False,
) -> tuple[Tensor, list[Tensor]]:
    """`loop` with a built-in cell. `input` [B,T,I] and `gate` [B,T] must be finite in the padding."""

    def step(current: Sequence[Tensor], state: list[Tensor]) -> list[Tensor]:
        h, *rest = cell.step(current[0], F.linear(state[0], weights.weight_hh, weights.bias_hh), state, current[-1])
        return [h if weight_hr is None else F.linear(h, weight_hr), *rest]

    projected = F.linear(input, weights.weight_ih, weights.bias_ih)
    return loop(step, [projected] if gate is None else [projected, gate.unsqueeze(2)], state, keep, reset, reverse)
