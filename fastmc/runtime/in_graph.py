"""Finds the launcher that a registered op runs. Its `backend` argument names a backend, or leaves the choice open."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fastmc import backends
from fastmc.backends.interface import Launcher
from fastmc.runtime import choosing
from fastmc.runtime.record import OpRecord
from fastmc.runtime.stock_launcher import StockLauncher


class _ChoosingLauncher:
    """Runs our GPU kernels or stock torch, by the verdict on the real tensors. It serves calls of one signature.

    A graph's shapes are fixed before the choice, so the tensors that our kernels save are allocated either way.
    """

    def __init__(self, op: OpRecord) -> None:
        self._op, self._backend = op, backends.gpu_backend(op.name)
        self._kernels = backends.launcher(self._backend, op.name)
        self.NEEDS_OUTPUTS, self.allocate_saved = self._kernels.NEEDS_OUTPUTS, self._kernels.allocate_saved
        self._chosen: dict[bool, Launcher] = {}  # by whether the graph trains

    def _choose(self, call: Any, training: bool) -> Launcher:
        if training not in self._chosen:
            choice = choosing.choose_in_graph(self._op, self._backend, call, training)
            self._chosen[training] = self._kernels if choice.backend == self._backend else StockLauncher(self._op)
        return self._chosen[training]

    def forward(self, call: Any, outputs: Sequence[Tensor], saved: Sequence[Tensor]) -> None:
        # If the kernels never save anything, this asks about inference. Their two passes are independent then.
        self._choose(call, bool(saved)).forward(call, outputs, saved)

    def backward(self, call: Any, saved: Sequence[Tensor], output_grads: Sequence[Tensor | None], grads: Any) -> None:
        self._choose(call, True).backward(call, saved, output_grads, grads)


def launcher(op: OpRecord, backend: str) -> Launcher:
    if backend == backends.AUTOMATIC:
        return _ChoosingLauncher(op)
    return StockLauncher(op) if backend == "torch" else backends.launcher(backend, op.name)
