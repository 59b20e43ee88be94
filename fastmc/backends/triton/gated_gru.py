"""The launcher of `gated_gru`, which runs the shared time loop with one direction and an attention gate."""

from collections.abc import Sequence

from torch import Tensor

from fastmc.backends.calls import GatedGRU
from fastmc.backends.triton import scan

NEEDS_OUTPUTS = False
_CELLS = {"dmn": "gru", "agru": "agru", "augru": "augru"}


def _one_direction(state: Tensor | None) -> Tensor | None:
    return None if state is None else state.unsqueeze(0)


def _layer(tensors: GatedGRU, mode: str) -> scan.Layer:
    """`tensors` is the call itself, or its gradients."""
    h0 = _one_direction(tensors.h0)
    return scan.Layer(
        _CELLS[mode], tensors.input, tensors.gate, tensors.mask, h0, c0=None, directions=[tensors.weights]
    )


def _results(call: GatedGRU, outputs: Sequence[Tensor | None]) -> scan.Results:
    return scan.Results(states=outputs[1] if call.return_states else None, h_n=_one_direction(outputs[0]))


def allocate_saved(call: GatedGRU) -> list[Tensor]:
    return [scan.allocate_activations(call.input, _CELLS[call.mode], call.weight_hh.shape[1], runs=1)]


def forward(call: GatedGRU, outputs: Sequence[Tensor], saved: Sequence[Tensor]) -> None:
    scan.forward(_layer(call, call.mode), _results(call, outputs), saved[0] if saved else None)


def backward(call: GatedGRU, saved: Sequence[Tensor], output_grads: Sequence[Tensor | None], grads: GatedGRU) -> None:
    scan.backward(_layer(call, call.mode), saved[0], _results(call, output_grads), _layer(grads, call.mode))
