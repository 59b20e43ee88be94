"""Which calls the Triton kernels can serve, and which of those stock torch serves faster.

A time loop wins while its recurrent weights stay on the chip. Beyond that each program reads them all through one
multiprocessor at every step, where torch's products use the whole card. `python -m bench.card` prints the crossovers.
"""

from typing import Any

import torch

from fastmc import private
from fastmc.backends.calls import BiAttention, EpisodicMemory, GatedGRU, RecurrentStack
from fastmc.backends.triton.scan_tiles import ARCHITECTURES, weights_stay_on_chip

MAX_WIDTH = 1024
# The hidden sizes from which a call goes to "torch", by whether it is in half precision. These are estimates.
GATED_GRU_CROSSOVER = {True: 768, False: 512}
EPISODIC_MEMORY_CROSSOVER = {True: 512, False: 384}


def _width(call: Any) -> int:
    if isinstance(call, GatedGRU):
        return call.weight_hh.shape[1]
    return call[0].shape[2] if isinstance(call, (BiAttention, EpisodicMemory)) else 0


def limit(call: Any) -> str | None:
    return f"the Triton kernels take widths up to {MAX_WIDTH}" if _width(call) > MAX_WIDTH else None


@private.constant_while_compiling
def _stays_on_chip(cell: str, size: int, half: bool, device: torch.device) -> bool:
    shared_memory = ARCHITECTURES["sm_90"].shared_memory * 1024  # for the interpreter, and for fake tensors
    if device.type == "cuda" and torch.cuda.is_available():
        card: Any = torch.cuda.get_device_properties(device)
        shared_memory = card.shared_memory_per_block_optin
    return weights_stay_on_chip(cell, size, "half" if half else "ieee", shared_memory)


def handover(call: Any) -> str | None:
    half = call[0].dtype != torch.float32
    if isinstance(call, RecurrentStack) and call.mask is None and call.reset is None:
        return "cuDNN takes a recurrence with no mask as it is"
    if torch.compiler.is_exporting():  # a loop in Python would tie the graph to one length
        return None
    if isinstance(call, RecurrentStack):
        half = half or torch.is_autocast_enabled(call.input.device.type)
        if not _stays_on_chip(call.cell, call.hidden_size, half, call.input.device):
            return (
                f"the recurrent weights of hidden size {call.hidden_size} do not stay on the chip, so cuDNN is faster"
            )
    elif isinstance(call, (GatedGRU, EpisodicMemory)):
        least = (GATED_GRU_CROSSOVER if isinstance(call, GatedGRU) else EPISODIC_MEMORY_CROSSOVER)[half]
        if _width(call) >= least:
            return f"torch's products are faster than our time loop from a hidden size of {least}"
    return None
