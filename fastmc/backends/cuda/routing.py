"""Which calls the CUDA kernels can serve, and which of those stock torch serves faster.

We keep what stock torch cannot do or does badly: short batches, variable lengths, windows, returned weights and
decoding. From some length on, its flash and cuDNN kernels win. `python -m bench.card` prints those crossovers for the
card that it runs on.
"""

from typing import Literal, NamedTuple

import torch

from fastmc import private
from fastmc.backends.calls import MaskedAttention, VarlenAttn
from fastmc.backends.cuda import runtime

MAX_WIDTH = 256
NEVER = 2**62


class Crossover(NamedTuple):
    """The shorter of a call's two lengths from which it goes to "torch"."""

    forward: int
    training: int
    source: Literal["estimate", "measured on an H100"]


# By architecture, arithmetic and masks. "plain" has at most SDPA's own causal flag, "padded" has a padding mask,
# which our kernels skip and SDPA's do not, and "masked" has an `attn_mask` alone.
# fmt: off
CROSSOVERS = {
    (75, "half", "plain"):     Crossover(0,     0,     "estimate"),  # our kernels have no tensor cores there
    (75, "half", "padded"):    Crossover(0,     0,     "estimate"),
    (75, "half", "masked"):    Crossover(0,     0,     "estimate"),
    (75, "float32", "plain"):  Crossover(512,   512,   "estimate"),
    (75, "float32", "padded"): Crossover(NEVER, NEVER, "estimate"),
    (75, "float32", "masked"): Crossover(512,   512,   "estimate"),
    (80, "half", "plain"):     Crossover(512,   512,   "estimate"),
    (80, "half", "padded"):    Crossover(NEVER, NEVER, "estimate"),
    (80, "half", "masked"):    Crossover(NEVER, NEVER, "estimate"),
    (80, "float32", "plain"):  Crossover(512,   512,   "estimate"),
    (80, "float32", "padded"): Crossover(NEVER, NEVER, "estimate"),
    (80, "float32", "masked"): Crossover(512,   512,   "estimate"),
    (90, "half", "plain"):     Crossover(256,   256,   "estimate"),
    (90, "half", "padded"):    Crossover(NEVER, NEVER, "estimate"),
    (90, "half", "masked"):    Crossover(1024,  1024,  "estimate"),
    (90, "float32", "plain"):  Crossover(512,   512,   "estimate"),
    (90, "float32", "padded"): Crossover(NEVER, NEVER, "estimate"),
    (90, "float32", "masked"): Crossover(512,   512,   "estimate"),
}
# fmt: on


def limit(call: MaskedAttention | VarlenAttn) -> str | None:
    if call.query.shape[-1] > MAX_WIDTH or call.value.shape[-1] > MAX_WIDTH:
        op = "varlen_attn" if isinstance(call, VarlenAttn) else "masked_attention"
        return f"the GPU kernels of {op} take widths up to {MAX_WIDTH}"
    return None


@private.constant_while_compiling
def _architecture(device: torch.device) -> int:
    """The table's architecture that is most like the device's. sm_120 has the tensor cores of sm_89."""
    found = runtime.probe(runtime.index_of(device)).architecture
    return 75 if found < 80 else 90 if 90 <= found < 120 else 80


def handover(call: MaskedAttention | VarlenAttn) -> str | None:
    # SDPA would need a padded copy, or a mask of the scores' shape. The window (-1, 0) is only its causal flag.
    if isinstance(call, VarlenAttn) or call.window_left >= 0 or call.window_right > 0:
        return None
    # An exported graph must serve every length, so no length may decide what is in it.
    if call.need_weights or torch.compiler.is_exporting():
        return None
    padded = call.key_mask is not None or call.query_mask is not None
    masks = "padded" if padded else "plain" if call.attn_mask is None else "masked"
    arithmetic = "float32" if call.query.dtype == torch.float32 else "half"
    architecture = _architecture(call.query.device)
    crossover = CROSSOVERS[architecture, arithmetic, masks]
    training = torch.is_grad_enabled() and any(x.requires_grad for x in (call.query, call.key, call.value))
    least = crossover.training if training else crossover.forward
    if least == NEVER or call.query.shape[2] < least or call.key.shape[2] < least:
        return None
    kind = f"{masks} attention in {arithmetic} on sm_{architecture}"
    return f"SDPA is faster from {least} positions, for {kind} ({crossover.source})"
