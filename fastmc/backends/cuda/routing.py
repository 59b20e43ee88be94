"""Decides which calls the CUDA kernels can serve, and which of those are expected to be faster on stock torch.

Our kernels take what stock torch cannot do or does badly: short sequences, variable lengths, windows, returned weights
and decoding. From some sequence length on, its flash and cuDNN kernels should win. `python -m bench.card` measures
those crossovers on the card that it runs on.
"""

from typing import Literal, NamedTuple

import torch

from fastmc import private
from fastmc.backends.calls import MaskedAttention, VarlenAttn
from fastmc.backends.cuda import runtime

MAX_WIDTH = 256
NEVER = 2**62


class Crossover(NamedTuple):
    """A call goes to the "torch" backend if its query length and its key length both reach this figure."""

    forward: int
    training: int
    source: Literal["estimate", "measured on an H100"]


# The keys are (architecture, precision, masks). A "plain" call has no mask beyond SDPA's own causal flag. A "padded"
# one has a padding mask, whose positions our kernels skip and SDPA's do not. A "masked" one has only an `attn_mask`.
# fmt: off
CROSSOVERS = {
    (75, "half", "plain"):     Crossover(0,     0,     "estimate"),  # our kernels use no tensor cores there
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


def why_too_wide(call: MaskedAttention | VarlenAttn) -> str | None:
    """Return the reason why the kernels cannot serve this call, or None if they can."""
    if call.query.shape[-1] > MAX_WIDTH or call.value.shape[-1] > MAX_WIDTH:
        op = "varlen_attn" if isinstance(call, VarlenAttn) else "masked_attention"
        return f"the GPU kernels of {op} take widths up to {MAX_WIDTH}"
    return None


@private.constant_while_compiling
def _architecture(device: torch.device) -> int:
    """Return the architecture in CROSSOVERS that is most like the device's."""
    architecture = runtime.probe(runtime.index_of(device)).architecture
    if architecture < 80:
        return 75
    return 90 if 90 <= architecture < 120 else 80  # sm_120 has the tensor cores of sm_89


def why_slower(call: MaskedAttention | VarlenAttn) -> str | None:
    """Return the reason why stock torch is the faster choice for this call, or None to use our kernels."""
    # SDPA would need a padded copy for variable lengths, and an [L,S] mask for any window but the causal (-1, 0).
    if isinstance(call, VarlenAttn) or call.window_left >= 0 or call.window_right > 0:
        return None
    # SDPA returns no weights. An exported graph must serve every length, so its contents must not depend on one.
    if call.need_weights or torch.compiler.is_exporting():
        return None
    padded = call.key_mask is not None or call.query_mask is not None
    masks = "padded" if padded else "plain" if call.attn_mask is None else "masked"
    precision = "float32" if call.query.dtype == torch.float32 else "half"
    architecture = _architecture(call.query.device)
    crossover = CROSSOVERS[architecture, precision, masks]
    training = torch.is_grad_enabled() and any(x.requires_grad for x in (call.query, call.key, call.value))
    min_length = crossover.training if training else crossover.forward
    if min_length == NEVER or call.query.shape[2] < min_length or call.key.shape[2] < min_length:
        return None
    kind = f"{masks} attention in {precision} on sm_{architecture}"
    return f"SDPA is faster from {min_length} positions, for {kind} ({crossover.source})"
