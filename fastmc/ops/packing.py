"""The order of a `PackedSequence`'s samples and rows, and its padded form for the routes that need one."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fastmc import tracing
from fastmc.backends.calls import GatedGRU

_State = TypeVar("_State", Tensor, Tensor | None)


def check_exporter_packs(op: str) -> None:
    if tracing.exporter() == "onnx":
        raise NotImplementedError(
            f"{op}: input is a PackedSequence, which torch's default ONNX exporter cannot translate: "
            "pass the padded batch and `mask=`, or export with `dynamo=False`"
        )


def longest_first(state: _State, sequence: PackedSequence, dim: int) -> _State:
    """A state with its samples along `dim` in packed order. One that does not fit is left for the op to refuse."""
    order = sequence.sorted_indices
    if order is None or not isinstance(state, Tensor) or state.shape[dim : dim + 1] != order.shape:
        return state
    return state.index_select(dim, order) if state.device == order.device else state


def in_batch_order(state: Tensor, sequence: PackedSequence, dim: int) -> Tensor:
    return state if sequence.unsorted_indices is None else state.index_select(dim, sequence.unsorted_indices)


def steps_and_ranks(batch_sizes: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """For each packed row, its step, and its sample's place among the samples, longest first."""
    if int(batch_sizes.sum()) != rows or bool((batch_sizes.diff() > 0).any()):
        raise ValueError(
            f"the packed data has {rows} rows, but batch_sizes must never increase and must add up to that"
        )
    steps = torch.repeat_interleave(batch_sizes)
    return steps, torch.arange(rows, device="cpu") - (batch_sizes.cumsum(0) - batch_sizes)[steps]


def run_padded(run: Callable[[Any], Sequence[Tensor]], call: Any) -> list[Tensor]:
    """The outputs of a packed `GatedGRU` or `Recurrent` call, from `run` on its padded form.

    Each way is one indexed copy, where torch's helpers copy step by step.
    """
    batch, length, device = call.packed_batch, len(call.batch_sizes), call.input.device
    steps, ranks = steps_and_ranks(call.batch_sizes, len(call.input))
    places = steps.add(ranks, alpha=length).to(device, non_blocking=True)

    def padded(rows: Tensor) -> Tensor:
        """The padding is left unwritten, since no op reads it."""
        flat = rows.new_empty((batch * length, *rows.shape[1:])).index_copy_(0, places, rows)
        return flat.view(batch, length, *rows.shape[1:])

    lengths = ranks.bincount(minlength=batch).to(device, non_blocking=True)
    call = call._replace(input=padded(call.input), mask=lengths, batch_sizes=None, packed_batch=0)
    gated = isinstance(call, GatedGRU)
    outputs = list(run(call._replace(gate=padded(call.gate)) if gated else call))
    if not gated or call.return_states:
        states = 1 if gated else 0
        outputs[states] = outputs[states].flatten(0, 1).index_select(0, places)
    return outputs
