"""The launcher of `recurrent`, which runs the shared time loop with one direction or two, and no attention gate."""

from collections.abc import Sequence

from torch import Tensor

from fastmc.backends.calls import Recurrent
from fastmc.backends.triton import scan

NEEDS_OUTPUTS = False


def _layer(tensors: Recurrent, call: Recurrent) -> scan.Layer:
    """`tensors` is the call itself, or its gradients."""
    forward_weights = scan.Weights(tensors.weight_ih, tensors.weight_hh, tensors.bias_ih, tensors.bias_hh)
    reverse_weights = scan.Weights(
        tensors.reverse_weight_ih, tensors.reverse_weight_hh, tensors.reverse_bias_ih, tensors.reverse_bias_hh
    )
    directions = [forward_weights, reverse_weights] if call.bidirectional else [forward_weights]
    return scan.Layer(call.cell, tensors.input, None, tensors.mask, tensors.h0, tensors.c0, directions, call.reset)


def allocate_saved(call: Recurrent) -> list[Tensor]:
    return [
        scan.allocate_activations(call.input, call.cell, call.weight_hh.shape[1], runs=2 if call.bidirectional else 1)
    ]


def forward(call: Recurrent, outputs: Sequence[Tensor], saved: Sequence[Tensor]) -> None:
    scan.forward(_layer(call, call), scan.Results(*outputs), saved[0] if saved else None)


def backward(call: Recurrent, saved: Sequence[Tensor], output_grads: Sequence[Tensor | None], grads: Recurrent) -> None:
    scan.backward(_layer(call, call), saved[0], scan.Results(*output_grads), _layer(grads, call))
