"""Running a call on a `PackedSequence`'s rows with code that needs a padded batch.

A packed sequence sorts its samples longest first, and a sample's *rank* is its index in that order. Its rows hold step
0 of every sample, then step 1 of those that have one, and so on. `batch_sizes[t]` counts the rows of step t.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastmc.backends.calls import GatedGRU


def steps_and_ranks(batch_sizes: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Return the time step of each packed row, and the rank of its sample."""
    if int(batch_sizes.sum()) != rows or bool((batch_sizes.diff() > 0).any()):
        raise ValueError(
            f"the packed data has {rows} rows, but batch_sizes must never increase and must add up to that"
        )
    steps = torch.repeat_interleave(batch_sizes)
    return steps, torch.arange(rows, device="cpu") - (batch_sizes.cumsum(0) - batch_sizes)[steps]


def run_padded(run: Callable[[Any], Sequence[Tensor]], call: Any) -> list[Tensor]:
    """Run a packed `GatedGRU` or `Recurrent` call as a padded one, and pack its states again.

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
    outputs = list(run(call._replace(gate=padded(call.gate)) if gated else call._replace(batch_first=True)))
    if not gated or call.return_states:
        states_index = 1 if gated else 0
        outputs[states_index] = outputs[states_index].flatten(0, 1).index_select(0, padded_rows)
    return outputs
