"""A loop over time that stays a loop in the exported file. A Python loop would be unrolled to the example's length."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmc import private, tracing
from fastmc.cells import Cell

# A step function computes the next state [B,*] from the state, one step of `projected`, one step of `control`, and the
# weights. TorchScript compiles it, so it must have type annotations and use nothing but its arguments and torch.
Step = Callable[[Tensor, Tensor, Tensor, list[Tensor]], Tensor]


@functools.cache
def gated_step(cell: Cell) -> Step:
    """The step of a gated cell. Its control is the gate [B,1], and its weights are `weight_hh` and `bias_hh`."""
    cell_step = cell.step

    def step(state: Tensor, projected: Tensor, gate: Tensor, weights: list[Tensor]) -> Tensor:
        return cell_step(projected, F.linear(state, weights[0], weights[1]), [state], gate)[0]

    return step


@functools.cache
def masked_step(cell: Cell, has_projection: bool) -> Step:
    """The step of any other cell. The parts of its state lie side by side, and `weight_hr` may be a third weight.

    Its control is two flags [B,2]: whether the step is kept, and whether the state is reset first.
    """
    cell_step = cell.step

    def advance(state: Tensor, projected: Tensor, flags: Tensor, weights: list[Tensor]) -> list[Tensor]:
        state, size = state.masked_fill(flags[:, 1:], 0.0), weights[0].size(1)
        h = state[:, :size]
        return cell_step(projected, F.linear(h, weights[0], weights[1]), [h, state[:, size:]], h)

    def step(state: Tensor, projected: Tensor, flags: Tensor, weights: list[Tensor]) -> Tensor:
        return torch.where(flags[:, :1], torch.cat(advance(state, projected, flags, weights), 1), state)

    def projecting_step(state: Tensor, projected: Tensor, flags: Tensor, weights: list[Tensor]) -> Tensor:
        h, c = advance(state, projected, flags, weights)
        return torch.where(flags[:, :1], torch.cat([F.linear(h, weights[2]), c], 1), state)

    return projecting_step if has_projection else step


def time_loop(
    step: Step, state: Tensor, projected: Tensor, control: Tensor, weights: list[Tensor], return_states: bool = True
) -> list[Tensor]:
    """Apply `step` along the sequences `projected` and `control` [T,B,*].

    The result holds the last state, followed with `return_states` by the state after each step.
    """
    if torch.jit.is_tracing():  # type: ignore[attr-defined]
        last, history = _scripted(step)(state, projected, control, weights, return_states)
        # The ONNX exporter loses track of shapes in a loop, and some operators after it need them.
        shape = (state.shape[0], int(state.shape[1]))
        return [last.view(shape), history.view(projected.shape[0], *shape)] if return_states else [last.view(shape)]

    def body(state: Tensor, projected: Tensor, control: Tensor, *weights: Tensor) -> list[Tensor]:
        state = step(state, projected, control, list(weights))
        return [state, state.clone()] if return_states else [state]

    # An ONNX file has no gradients, and torch would spend seconds on tracing the loop's backward pass.
    if tracing.exporter():
        state, projected, control, *weights = (x.detach() for x in (state, projected, control, *weights))
    return private.scan(body, tracing.dense(state), [projected, control], weights)


@functools.lru_cache(maxsize=32)
def _scripted(step: Step) -> Callable[[Tensor, Tensor, Tensor, list[Tensor], bool], tuple[Tensor, Tensor]]:
    """Compile a loop over `step`. The tracer copies compiled control flow into its graph, and ONNX gets a `Loop`."""

    def loop(
        state: Tensor, projected: Tensor, control: Tensor, weights: list[Tensor], return_states: bool
    ) -> tuple[Tensor, Tensor]:
        history = [state]  # The initial state gives `stack` something to work on if there are no steps.
        for index in range(projected.size(0)):
            state = step(state, projected[index], control[index], weights)
            if return_states:
                history.append(state)
        return state, torch.stack(history)[1:]

    return torch.jit.script(loop)
