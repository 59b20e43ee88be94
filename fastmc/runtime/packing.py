"""Helpers for a `PackedSequence`: the order of its samples and rows, and its conversion to a padded batch.

A packed sequence sorts its samples longest first, and a sample's *rank* is its index in that order. Its rows hold step
0 of every sample, then step 1 of those that have one, and so on. `batch_sizes[t]` counts the rows of step t.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fastmc import tracing
from fastmc.backends.calls import GatedGRU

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


def steps_and_ranks(batch_sizes: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Return the time step of each packed row, and the rank of its sample."""
    if int(batch_sizes.sum()) != rows or bool((batch_sizes.diff() > 0).any()):
        raise ValueError(
            f"the packed data has {rows} rows, but batch_sizes must never increase and must add up to that"
        )
    steps = torch.repeat_interleave(batch_sizes)
    return steps, torch.arange(rows, device="cpu") - (batch_sizes.cumsum(0) - batch_sizes)[steps]


def run_padded(run: Callable[[Any], Sequence[Tensor]], call: Any) -> list[Tensor]:
    """Run a packed `GatedGRU` or `Recurrent` call on a backend that needs padded input, and pack its states again.

    `run` receives the padded call. Padding and packing each take one indexed copy, whereas torch's own helpers copy
    step by step.
    """
    batch, length, device = call.packed_batch, len(call.batch_sizes), call.input.device
    steps, ranks = steps_and_ranks(call.batch_sizes, len(call.input))
    # Each packed row goes to row `rank * length + step` of the flattened [B,T] batch.
    padded_rows = steps.add(ranks, alpha=length).to(device, non_blocking=True)

    def padded(rows: Tensor) -> Tensor:
        """The padding is left unwritten, since no op reads it."""
        flat = rows.new_empty((batch * length, *rows.shape[1:])).index_copy_(0, padded_rows, rows)
        return flat.view(batch, length, *rows.shape[1:])

    lengths = ranks.bincount(minlength=batch).to(device, non_blocking=True)
    call = call._replace(input=padded(call.input), mask=lengths, batch_sizes=None, packed_batch=0)
    gated = isinstance(call, GatedGRU)
    outputs = list(run(call._replace(gate=padded(call.gate)) if gated else call))
    if not gated or call.return_states:
        states_index = 1 if gated else 0
        outputs[states_index] = outputs[states_index].flatten(0, 1).index_select(0, padded_rows)
    return outputs
