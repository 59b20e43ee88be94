"""Which calls the Triton kernels can serve, and which of those stock torch serves faster."""

from typing import Any

from fastmc.backends.calls import BiAttention, EpisodicMemory, GatedGRU, RecurrentStack

MAX_WIDTH = 1024


def limit(call: Any) -> str | None:
    if isinstance(call, (BiAttention, EpisodicMemory)) and call[0].shape[2] > MAX_WIDTH:
        return f"the Triton kernels take widths up to {MAX_WIDTH}"
    if isinstance(call, GatedGRU) and call.weight_hh.shape[1] > MAX_WIDTH:
        return f"the Triton kernels take widths up to {MAX_WIDTH}"
    return None


def handover(call: Any) -> str | None:
    if isinstance(call, RecurrentStack) and call.mask is None:
        return "cuDNN takes a recurrence with no mask as it is"
    return None
