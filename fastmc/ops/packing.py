"""Helpers for a `PackedSequence`, which sorts its samples longest first."""

from typing import TypeVar

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fastmc import tracing

_State = TypeVar("_State", Tensor, Tensor | None)


def check_exporter_packs(op: str) -> None:
    """Raise if the exporter that is recording this call cannot translate packed input."""
    if tracing.exporter() == "onnx":
        raise NotImplementedError(
            f"{op}: input is a PackedSequence, which torch's default ONNX exporter cannot translate: "
            "pass the padded batch and `mask=`, or export with `dynamo=False`"
        )


def longest_first(state: _State, sequence: PackedSequence, dim: int) -> _State:
    """Sort the samples of `state`, which lie along `dim`, into the order of `sequence`.

    A state of the wrong type, size or device is returned as it is, so that the op's checks report it.
    """
    order = sequence.sorted_indices
    if order is None or not isinstance(state, Tensor) or state.shape[dim : dim + 1] != order.shape:
        return state
    return state.index_select(dim, order) if state.device == order.device else state


def in_batch_order(state: Tensor, sequence: PackedSequence, dim: int) -> Tensor:
    """Undo `longest_first`."""
    return state if sequence.unsorted_indices is None else state.index_select(dim, sequence.unsorted_indices)
