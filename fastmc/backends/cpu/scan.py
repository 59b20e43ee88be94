"""The launcher of `scan`, which compiles a traced cell for the interpreter in csrc/cpu/scan."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fastmc.backends.calls import CompiledScan, Scan
from fastmc.backends.cpu.assembling import assembled


class ScanLauncher:
    NEEDS_OUTPUTS = False

    def __init__(self, native: ModuleType) -> None:
        self._native, self._operations = native, tuple(native.SCAN_OPERATIONS)

    def _compiled(self, call: Scan, code: Tensor) -> CompiledScan:
        return CompiledScan(call.state, call.mask, call.reset, code, call.operands, call.steps, call.reverse)

    def allocate_saved(self, call: Scan) -> list[Tensor]:
        """A header comes before the records, and a line after them, since the last vector of a value may overrun it."""
        size = assembled(call.program, self._operations, True).record_size
        floats = 2 * self._native.RECORD_LINE + call.state.shape[0] * call.steps * size
        return [call.state.new_empty(floats, dtype=torch.float32)]

    def forward(self, call: Scan, outputs: Sequence[Tensor], saved: Sequence[Tensor]) -> None:
        code = assembled(call.program, self._operations, len(saved) > 0).code
        self._native.scan_forward(self._compiled(call, code), outputs, saved)

    def backward(self, call: Scan, saved: Sequence[Tensor], output_grads: Sequence[Tensor | None], grads: Any) -> None:
        wanted = tuple([grad is not None for grad in grads.operands])
        code = assembled(call.program, self._operations, True, wanted).code
        self._native.scan_backward(self._compiled(call, code), saved, output_grads, self._compiled(grads, code))
