"""Which calls the Triton kernels can serve, and the small calls that stand for them in a trial."""

import functools
from typing import Any

import torch

from fastmc.backends.calls import BiAttention, EpisodicMemory, GatedGRU, Recurrent
from fastmc.backends.interface import Decline, Sizes
from fastmc.backends.triton.scan_tiles import large_batch

MAX_WIDTH = 1024
_CELLS = ("gru", "lstm")  # those of `recurrent` that `kernels/cells.py` has


def _width(call: Any) -> int:
    """The width that MAX_WIDTH limits, or 0 for a call that has no such limit."""
    if isinstance(call, GatedGRU):
        return call.weight_hh.shape[1]
    if isinstance(call, BiAttention):
        return call.context.shape[2]
    return call.facts.shape[2] if isinstance(call, EpisodicMemory) else 0


def declines(call: Any) -> Decline | None:
    """Why the kernels cannot serve `call` on any device, or None if they can."""
    if isinstance(call, Recurrent) and (call.proj_size or call.cell not in _CELLS):
        missing = "an LSTM with projections" if call.proj_size else f"the cell {call.cell!r}"
        return Decline(f"Triton has no kernel for {missing}, which cuDNN serves", is_silent=True)
    return Decline(f"the Triton kernels take widths up to {MAX_WIDTH}") if _width(call) > MAX_WIDTH else None


@functools.cache
def _large_batch(size: int, device: torch.device) -> int | None:
    properties: Any = torch.cuda.get_device_properties(device)
    return large_batch(size, properties.shared_memory_per_block_optin)


def trial_sizes(call: Any, sizes: Sizes) -> tuple[Sizes, ...]:
    """Only two sizes affect compilation: the query's length, by its bucket, and the batch of a time loop."""
    if isinstance(call, (GatedGRU, Recurrent)):
        size, directions = (call.hidden_size, call.directions) if isinstance(call, Recurrent) else (_width(call), 1)
        sequences = _large_batch(size, call.input.device)
        is_large = sequences is not None and sizes.batch * directions >= sequences
        return (Sizes(-(-sequences // directions), 3, 0) if sequences and is_large else Sizes(4, 9, 0),)
    if isinstance(call, EpisodicMemory):
        return (Sizes(4, 9, 0),)
    return (Sizes(4, 70, 11 if sizes.other_length <= 32 else 50 if sizes.other_length <= 64 else 70),)
