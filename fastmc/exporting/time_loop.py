"""A loop over time that stays a loop in the file. One written in Python would be unrolled to the example's length."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from fastmc import private, tracing

# The next state [B,*], from the state, one step of `projected`, one step of `control`, and the weights.
# TorchScript compiles it, so it has type annotations and uses nothing but its arguments and torch.
Step = Callable[[Tensor, Tensor, Tensor, list[Tensor]], Tensor]


def time_loop(
    step: Step, state: Tensor, projected: Tensor, control: Tensor, weights: list[Tensor], keep_history: bool = True
) -> list[Tensor]:
    """The last state, and then with `keep_history` the state after each step. The sequences are [T,B,*]."""
    if tracing.exporter() == "jit":
        last, history = _scripted(step)(state, projected, control, weights, keep_history)
        # The ONNX exporter loses track of shapes in a loop, and some operators after it need them.
        shape = (state.shape[0], int(state.shape[1]))
        return [last.view(shape), history.view(projected.shape[0], *shape)] if keep_history else [last.view(shape)]

    def body(state: Tensor, projected: Tensor, control: Tensor, *weights: Tensor) -> list[Tensor]:
        state = step(state, projected, control, list(weights))
        return [state, state.clone()] if keep_history else [state]

    # An ONNX file has no gradients, and torch would spend seconds on tracing the loop's backward pass.
    state, projected, control, *weights = (x.detach() for x in (state, projected, control, *weights))
    return private.scan(body, tracing.dense(state), [projected, control], weights)


@functools.cache
def _scripted(step: Step) -> Callable[[Tensor, Tensor, Tensor, list[Tensor], bool], tuple[Tensor, Tensor]]:
    """The tracer copies a compiled function's control flow into its graph, and ONNX gets it as a `Loop`."""

    def loop(
        state: Tensor, projected: Tensor, control: Tensor, weights: list[Tensor], keep_history: bool
    ) -> tuple[Tensor, Tensor]:
        history = [state]  # so that there is something to stack when there are no steps
        for index in range(projected.size(0)):
            state = step(state, projected[index], control[index], weights)
            if keep_history:
                history.append(state)
        return state, torch.stack(history)[1:]

    return torch.jit.script(loop)
