"""The CPU backend, which runs the vectorised C++ kernels in `csrc/cpu`."""

import ctypes
import os
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fastmc import private
from fastmc.backends import native
from fastmc.backends.calls import GatedGRU, Recurrent, RecurrentCell
from fastmc.backends.cpu import routing
from fastmc.backends.cpu.scan import ScanLauncher
from fastmc.backends.interface import Decline
from fastmc.weights import FrozenWeight

OPS = (
    *("trilinear_similarity", "bi_attention", "gated_gru", "recurrent", "episodic_memory"),
    *("masked_attention", "varlen_attn", "self_attention", "dropout"),
    *("recurrent_cell", "scan", "frozen_linear", "encoder_layer"),
)
DEVICE_TYPE, READS_PACKED_ROWS, TAKES_STACKS = "cpu", True, True


def _load() -> ModuleType:
    """Import the native module, connect it to torch's thread pool, and apply FASTMC_CPU_ISA."""
    loaded = native.load("_fastmc_cpu")
    library = ctypes.CDLL(private.torch_library())
    functions = library.torch_parallel_for, library.torch_get_num_threads
    loaded.borrow_threads(*(ctypes.cast(function, ctypes.c_void_p).value for function in functions))
    loaded.read_precision_with(private.cpu_float32_precision)
    loaded.register_frozen_type(FrozenWeight)
    if name := os.environ.get("FASTMC_CPU_ISA"):
        try:
            loaded.use_instruction_set(name)
        except ValueError as error:
            raise ValueError(f"FASTMC_CPU_ISA: {error}") from None
    return loaded


# The module is loaded at import, because its fork handler only sees the forks that come after it is registered.
try:
    _module, _load_error = _load(), None
except native.StaleBuildError:
    raise
except ImportError as error:
    _load_error = str(error)


def is_built() -> bool:
    return _load_error is None


def module() -> ModuleType:
    """Return the native module, or raise the ImportError that says why it is unavailable."""
    if _load_error:
        raise ImportError(_load_error)
    return _module


def describe() -> str:
    if _load_error:
        return f"unavailable: {_load_error}"
    sets, unit = ", ".join(_module.instruction_sets()), _module.matrix_unit()
    products = "" if unit == "none" else f", bfloat16 products on {unit}"
    return f"{_module.instruction_set()} (of {sets}){products}, {torch.get_num_threads()} threads"


def declines(device: torch.device, call: Any = None) -> Decline | None:
    if _load_error or device.type != "cpu":
        return Decline(_load_error or f"it takes CPU tensors, and these are on {device}")
    reason = call is not None and routing.why_slower(_module, call)
    return Decline(reason, is_able=True) if reason else None


def launcher(op: str) -> Any:
    """The native functions are exposed unwrapped, to save a Python call. Most ops recompute, and so save nothing."""
    if op == "scan":
        return ScanLauncher(module())
    saved = {"gated_gru": _gated_gru_records, "recurrent": _stack_records, "recurrent_cell": _cell_records}
    return SimpleNamespace(
        NEEDS_OUTPUTS=False,
        allocate_saved=saved.get(op, lambda call: []),
        forward=getattr(module(), f"{op}_forward"),
        backward=getattr(module(), f"{op}_backward", None),
    )


def _record_floats(input: Tensor, hidden_size: int, cell: str, directions: int, extra_slots: int = 0) -> int:
    """Count the floats that one layer saves: a header of one cache line, and a record for each step.

    Only kept steps write a record. Padded steps are counted too, because counting the kept ones would read the mask.
    """
    line, slots = _module.RECORD_LINE, _module.RECORD_SLOTS[cell] + extra_slots
    steps = input.shape[0] * input.shape[1] if input.dim() == 3 else input.shape[0]
    floats: int = line + directions * steps * slots * ((hidden_size + line - 1) // line * line)
    return floats


def _gated_gru_records(call: GatedGRU) -> list[Tensor]:
    floats = _record_floats(call.input, call.weight_hh.shape[1], call.mode, 1)
    return [call.input.new_empty(floats, dtype=torch.float32)]


def _cell_records(call: RecurrentCell) -> list[Tensor]:
    return [
        call.input.new_empty(_record_floats(call.input, call.weight_hh.shape[1], call.cell, 1), dtype=torch.float32)
    ]


def _stack_records(call: Recurrent) -> list[Tensor]:
    """Allocate a row of records for each layer, and then the outputs of all layers but the last, if there are any."""
    input, size, directions = call.input, call.hidden_size, call.directions
    floats = _record_floats(input, size, call.cell, directions, 2 if call.proj_size else 0)
    saved = [input.new_empty(call.layers, floats, dtype=torch.float32)]
    if call.layers > 1:
        saved.append(input.new_empty(call.layers - 1, *input.shape[:-1], directions * (call.proj_size or size)))
    return saved
