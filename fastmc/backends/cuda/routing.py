"""Which calls the CUDA kernels can serve, and which of those stock torch serves faster."""

from fastmc.backends.calls import MaskedAttention

MAX_WIDTH = 256


def limit(call: MaskedAttention) -> str | None:
    if call.query.shape[3] > MAX_WIDTH or call.value.shape[3] > MAX_WIDTH:
        return f"the GPU kernels of masked_attention take widths up to {MAX_WIDTH}"
    return None


def handover(call: MaskedAttention) -> str | None:
    return None
