"""The launcher of `recurrent`, which runs the shared time loop with one direction or two, and no attention gate."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fastmc.backends.calls import Recurrent
from fastmc.backends.triton import scan

NEEDS_OUTPUTS = False


def _batch_first(call: Recurrent, x: Any) -> Any:
    return x if x is None or call.batch_first else x.transpose(0, 1)


def _layer(tensors: Recurrent, call: Recurrent) -> scan.Layer:
    """`tensors` is the call itself, or its gradients."""
    directions = [call._replace(weights=tensors.weights).cell_weights(0, index)[0] for index in range(call.directions)]
    input = _batch_first(call, tensors.input)
    return scan.Layer(call.cell, input, None, tensors.mask, tensors.h0, tensors.c0, directions, call.reset)


def _results(call: Recurrent, outputs: Sequence[Tensor | None]) -> scan.Results:
    return scan.Results(_batch_first(call, outputs[0]), *outputs[1:])


def allocate_saved(call: Recurrent) -> list[Tensor]:
    return [scan.allocate_activations(_batch_first(call, call.input), call.cell, call.hidden_size, call.directions)]


def forward(call: Recurrent, outputs: Sequence[Tensor], saved: Sequence[Tensor]) -> None:
    scan.forward(_layer(call, call), _results(call, outputs), saved[0] if saved else None)


def backward(call: Recurrent, saved: Sequence[Tensor], output_grads: Sequence[Tensor | None], grads: Recurrent) -> None:
    scan.backward(_layer(call, call), saved[0], _results(call, output_grads), _layer(grads, call))
