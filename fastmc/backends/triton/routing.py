"""Which calls the Triton kernels can serve, and which of those stock torch is expected to serve faster.

A time loop wins while its recurrent weights stay on a multiprocessor. Beyond that size, each program reads all of them
through one multiprocessor at every step, whereas torch's products use the whole GPU. `python -m bench.card` measures
the crossovers.
"""

from typing import Any, NamedTuple

import torch

from fastmc import private
from fastmc.backends.calls import BiAttention, EpisodicMemory, GatedGRU, Recurrent
from fastmc.backends.triton.scan_tiles import ARCHITECTURES, weights_stay_on_chip

MAX_WIDTH = 1024


class Crossover(NamedTuple):
    """The hidden size from which a call goes to "torch", for each precision. The figures below are estimates."""

    half: int
    float32: int


GATED_GRU_CROSSOVER = Crossover(half=768, float32=512)
EPISODIC_MEMORY_CROSSOVER = Crossover(half=512, float32=384)


def _width(call: Any) -> int:
    """The width that MAX_WIDTH limits, or 0 for a call that has no such limit."""
    if isinstance(call, GatedGRU):
        return call.weight_hh.shape[1]
    if isinstance(call, BiAttention):
        return call.context.shape[2]
    return call.facts.shape[2] if isinstance(call, EpisodicMemory) else 0


def why_too_wide(call: Any) -> str | None:
    """Why the kernels cannot serve `call`, or None if they can."""
    return f"the Triton kernels take widths up to {MAX_WIDTH}" if _width(call) > MAX_WIDTH else None


@private.constant_while_compiling
def _stays_on_chip(cell: str, size: int, half: bool, device: torch.device) -> bool:
    shared_memory = ARCHITECTURES["sm_90"].shared_memory * 1024  # for the interpreter, and for fake tensors
    if device.type == "cuda" and torch.cuda.is_available():
        properties: Any = torch.cuda.get_device_properties(device)
        shared_memory = properties.shared_memory_per_block_optin
    return weights_stay_on_chip(cell, size, "half" if half else "ieee", shared_memory)


def why_slower(call: Any) -> str | None:
    """Why stock torch should be faster on `call`, or None if it should not."""
    half = call[0].dtype != torch.float32  # a call's first tensor has its dtype
    if isinstance(call, Recurrent) and call.mask is None and call.reset is None:
        return "cuDNN takes a recurrence with no mask as it is"
    if torch.compiler.is_exporting():  # a loop in Python would tie the graph to one length
        return None
    if isinstance(call, Recurrent):
        if not _stays_on_chip(call.cell, call.hidden_size, half, call.input.device):
            return (
                f"the recurrent weights of hidden size {call.hidden_size} do not stay on the chip, so cuDNN is faster"
            )
    elif isinstance(call, (GatedGRU, EpisodicMemory)):
        crossover = GATED_GRU_CROSSOVER if isinstance(call, GatedGRU) else EPISODIC_MEMORY_CROSSOVER
        min_size = crossover.half if half else crossover.float32
        if _width(call) >= min_size:
            return f"torch's products are faster than our time loop from a hidden size of {min_size}"
    return None
