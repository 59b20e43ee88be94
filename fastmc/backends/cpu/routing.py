"""The calls that stock torch runs faster than our CPU kernels."""

from types import ModuleType
from typing import Any

import torch

from fastmc import private
from fastmc.backends.calls import MaskedAttention, Recurrent, RecurrentCell, TrilinearSimilarity
from fastmc.weights import has_frozen

# From this many multiply-adds on, one step of a cell is two plain matrix products, and fusing the rest gains nothing.
_LARGE_STEP = 2**26


def why_slower(native: ModuleType, call: Any) -> str | None:
    if isinstance(call, RecurrentCell) and not has_frozen(call):
        if torch.compiler.is_compiling():
            return "the compiler fuses a cell with the code around it"
        if len(call.input) * (call.weight_ih.numel() + call.weight_hh.numel()) >= _LARGE_STEP:
            return "one step of this size is bound by its matrix products"
    if native.PROCESSOR_HAS_AMX and not torch.compiler.is_exporting() and _leaves_amx_to_torch(native, call):
        return "torch multiplies bfloat16 on AMX, which our kernels do not use at this size"
    return None


def _leaves_amx_to_torch(native: ModuleType, call: Any) -> bool:
    """Whether stock torch has a fused kernel on AMX for a call that we would compute in float32.

    These sizes are estimates. Below them a tile is mostly empty, and with padding our kernels have less work to do.
    """
    if call[0].dtype != torch.bfloat16:
        return False
    if isinstance(call, TrilinearSimilarity):  # It is one batched product.
        return bool(call.context.shape[1] >= 128 and call.query.shape[1] >= 16 and call.query.shape[2] >= 64)
    if isinstance(call, Recurrent):
        is_fused = call.cell == "lstm" and not (call.proj_size or call.packed_batch or has_frozen(call.weights))
        is_fused = is_fused and call.mask is None and call.reset is None
        is_large = call.batch >= 8 and call.hidden_size >= 128
        return (
            is_fused
            and is_large
            and not _rounds(native.rounds_recurrence, 32 if call.batch >= 32 else 8, int(call.hidden_size))
        )
    if isinstance(call, MaskedAttention):
        is_fused = call.key_mask is None and call.query_mask is None and not call.need_weights and not call.dropout_p
        is_fused = is_fused and call.window_left < 0 and call.window_right < 0
        rows, columns = call.query.shape[2], call.key.shape[2]
        if not is_fused or rows < 256 or columns < 256:
            return False
        is_long = bool(rows >= 1024 and columns >= 1024)
        return not _rounds(native.rounds_attention, *((1024, 1024) if is_long else (256, 256)))
    return False


@private.constant_while_compiling
def _rounds(ask: Any, *sizes: int) -> bool:
    """Callers pass a length that stands for its whole range, since the true one may be symbolic."""
    return bool(ask(*sizes))
