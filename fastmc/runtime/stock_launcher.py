"""Stock torch behind the interface of a launcher, for a registered op that must run it while a graph is running."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastmc import private
from fastmc.backends.calls import dtype_of
from fastmc.runtime import forms
from fastmc.runtime.record import OpRecord


def autocast_for(op: OpRecord, call: Any) -> torch.autocast:
    """The autocast region that a call of half precision with float32 weights was made in, where the op obeys one."""
    dtype = dtype_of(call)
    is_on = op.stock_obeys_autocast and dtype.itemsize == 2
    is_on = is_on and any(x is not None and x.dtype == torch.float32 for x in op.tensors(call))
    return torch.autocast(call[0].device.type, dtype if is_on else None, enabled=is_on, cache_enabled=False)


class StockLauncher:
    """A graph has no place for what stock torch would save, so backward runs forward again."""

    NEEDS_OUTPUTS = False

    def __init__(self, op: OpRecord) -> None:
        self._op = op

    def _run(self, call: Any) -> list[Tensor]:
        if getattr(call, "dropout_p", 0):  # Only the reference draws the same mask both times, from the call's seed.
            return forms.run_reference(self._op, call)
        with autocast_for(self._op, call):
            return forms.run_stock(self._op, call)

    def allocate_saved(self, call: Any) -> list[Tensor]:
        return []

    def forward(self, call: Any, outputs: Sequence[Tensor], saved: Sequence[Tensor]) -> None:
        with torch.no_grad():
            private.copy_each(list(outputs), self._run(call))

    def backward(self, call: Any, saved: Sequence[Tensor], output_grads: Sequence[Tensor | None], grads: Any) -> None:
        op, targets = self._op, self._op.tensors(grads)
        with private.autograd_inside_an_op():
            pairs = zip(op.tensors(call), targets, strict=True)
            tensors = [None if x is None else x.detach().requires_grad_(grad is not None) for x, grad in pairs]
            call = op.call_of(tensors, op.options(call))
            # cuDNN has a backward pass only in training mode. The call has no dropout that this would turn on.
            outputs = self._run(call._replace(is_training=True) if hasattr(call, "is_training") else call)
            used = [(y, torch.zeros_like(y) if dy is None else dy) for y, dy in zip(outputs, output_grads, strict=True)]
            outputs, upstream = map(list, zip(*(pair for pair in used if pair[0].requires_grad), strict=True))
            leaves = [x for x in tensors if x is not None and x.requires_grad]
            with private.autocast_off(call[0].device):
                found = torch.autograd.grad(outputs, leaves, upstream, materialize_grads=True)
        private.copy_each([grad for grad in targets if grad is not None], list(found))
