"""Which calls the Triton kernels can serve, and the small calls that stand for them in a trial."""

import functools
from typing import Any

import torch

from fastmc.backends.calls import BiAttention, EpisodicMemory, GatedGRU, Recurrent, Scan
from fastmc.backends.interface import Decline, Sizes
from fastmc.backends.triton.generated.kernels import loop_for
from fastmc.backends.triton.scan_tiles import large_batch
from fastmc.cells.traced.graph import Unfusable
from fastmc.weights import FrozenWeight

MAX_WIDTH = 1024
_CELLS = ("gru", "lstm")  # those of `recurrent` that `kernels/cells.py` has
_GENERATED_CELLS = ("rnn_tanh", "rnn_relu", "lstm")  # those that `traced_layer.py` has, the last with a projection


def is_generated(call: Recurrent) -> bool:
    """Whether the layer runs on a generated time loop, for lack of a hand-written one."""
    return call.proj_size > 0 or call.cell not in _CELLS


@functools.lru_cache(maxsize=256)
def _declines_cell(program: str, operand_count: int) -> Decline | None:
    try:
        loop_for(program, operand_count)
    except Unfusable as error:
        return Decline(str(error))
    return None


def _width(call: Any) -> int:
    """The width that MAX_WIDTH limits, or 0 for a call that has no such limit."""
    if isinstance(call, GatedGRU):
        return call.weight_hh.shape[1]
    if isinstance(call, BiAttention):
        return call.context.shape[2]
    return call.facts.shape[2] if isinstance(call, EpisodicMemory) else 0


def declines(call: Any) -> Decline | None:
    """Why the kernels cannot serve `call` on any device, or None if they can."""
    if isinstance(call, Scan):
        if any(isinstance(x, FrozenWeight) for x in call.operands):
            return Decline("the Triton kernels take no frozen weights")
        return _declines_cell(call.program, len(call.operands))
    if isinstance(call, Recurrent) and is_generated(call):
        if call.cell not in _GENERATED_CELLS:
            return Decline(f"Triton has no kernel for the cell {call.cell!r}", is_silent=True)
        if call.hidden_size > MAX_WIDTH:
            return Decline(f"Triton takes this layer up to a width of {MAX_WIDTH}, and cuDNN serves it", is_silent=True)
    return Decline(f"the Triton kernels take widths up to {MAX_WIDTH}") if _width(call) > MAX_WIDTH else None


@functools.cache
def _large_batch(size: int, device: torch.device) -> int | None:
    properties: Any = torch.cuda.get_device_properties(device)
    return large_batch(size, properties.shared_memory_per_block_optin)


def trial_sizes(call: Any, sizes: Sizes) -> tuple[Sizes, ...]:
    """Only two sizes affect compilation: the query's length, by its bucket, and the batch of a time loop."""
    if isinstance(call, (EpisodicMemory, Scan)) or (isinstance(call, Recurrent) and is_generated(call)):
        return (Sizes(4, 9, 0),)
    if isinstance(call, (GatedGRU, Recurrent)):
        size, directions = (call.hidden_size, call.directions) if isinstance(call, Recurrent) else (_width(call), 1)
        sequences = _large_batch(size, call.input.device)
        is_large = sequences is not None and sizes.batch * directions >= sequences
        return (Sizes(-(-sequences // directions), 3, 0) if sequences and is_large else Sizes(4, 9, 0),)
    return (Sizes(4, 70, 11 if sizes.other_length <= 32 else 50 if sizes.other_length <= 64 else 70),)
