"""The launcher of `recurrent`, which runs the shared time loop with one direction or two, and no attention gate."""

from collections.abc import Sequence

from torch import Tensor

from fastmc.backends.calls import Recurrent
from fastmc.backends.triton import scan, traced_layer
from fastmc.backends.triton.routing import is_generated

NEEDS_OUTPUTS = False


def _layer(tensors: Recurrent, call: Recurrent) -> scan.Layer:
    """`tensors` is the call itself, or its gradients."""
    directions = [call._replace(weights=tensors.weights).cell_weights(0, index)[0] for index in range(call.directions)]
    input = call.batch_major(tensors.input)
    return scan.Layer(call.cell, input, None, tensors.mask, tensors.h0, tensors.c0, directions, call.reset)


def _results(call: Recurrent, outputs: Sequence[Tensor | None]) -> scan.Results:
    return scan.Results(call.batch_major(outputs[0]), *outputs[1:])


def allocate_saved(call: Recurrent) -> list[Tensor]:
    if is_generated(call):
        return traced_layer.allocate_saved(call)
    return [scan.allocate_activations(call.batch_major(call.input), call.cell, call.hidden_size, call.directions)]


def forward(call: Recurrent, outputs: Sequence[Tensor], saved: Sequence[Tensor]) -> None:
    if is_generated(call):
        traced_layer.forward(call, outputs, saved)
    else:
        scan.forward(_layer(call, call), _results(call, outputs), saved[0] if saved else None)


def backward(call: Recurrent, saved: Sequence[Tensor], output_grads: Sequence[Tensor | None], grads: Recurrent) -> None:
    if is_generated(call):
        traced_layer.backward(call, saved, output_grads, grads)
    else:
        scan.backward(_layer(call, call), saved[0], _results(call, output_grads), _layer(grads, call))
