"""A growing tensor of steps for `KVCache`. It behaves like repeated `torch.cat`, but copies only the new steps.

The storage has spare room, which doubles when it runs out. New steps are only ever written after the earlier ones. So a
tensor that an earlier step saved for backward can share the storage with all the later steps, and it stays valid
whatever gradient mode they are written in.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastmc import private

_MIN_STORAGE_STEPS = 16


class StepBuffer(NamedTuple):
    """Steps along the second last dimension of a tensor. The caller tracks how many there are, and passes `count`."""

    storage: Tensor  # the steps, followed by room for more
    history: Tensor | None = None  # the same steps with their autograd history, if they need a gradient

    @classmethod
    def from_steps(cls, steps: Tensor) -> "StepBuffer":
        """Wrap `steps` without copying them. The buffer has no spare room, so it will never write to their memory."""
        return cls(steps.detach(), steps if steps.requires_grad else None)

    def read(self, count: int) -> Tensor:
        """Return the `count` steps, as a tensor that autograd may save even though more steps will be written."""
        if self.history is not None:
            return self.history
        if _is_traced():
            steps = self.storage.narrow(-2, 0, count)
            # A graph cannot use `_unversioned_prefix`, so autograd would see the later writes to a view and raise.
            return steps.clone() if torch.is_grad_enabled() else steps
        if self.storage.is_inference() and torch.is_grad_enabled():
            return self.storage.narrow(-2, 0, count).clone()
        return _unversioned_prefix(self.storage, count)

    def extended(self, count: int, new: Tensor, capacity: int) -> "StepBuffer":
        """Return a buffer with `new` after the `count` steps of this one, which still reads as it did before."""
        if _is_traced() and (torch.is_grad_enabled() or not torch.compiler.is_compiling()):
            earlier = self.storage.narrow(-2, 0, count) if self.history is None else self.history
            return StepBuffer.from_steps(torch.cat([earlier, new], -2))
        end = count + new.shape[-2]
        storage = self._with_room(count, end, capacity)
        needs_grad = torch.is_grad_enabled() and (new.requires_grad or self.history is not None)
        if end > count:  # even an empty write would move the version counter of a tensor given to `from_steps`
            storage.narrow(-2, count, end - count).copy_(new.detach() if needs_grad else new)
        return StepBuffer(storage, _apply_cat_in_place(self.history, new, [storage], count) if needs_grad else None)

    def _with_room(self, count: int, needed: int, capacity: int) -> Tensor:
        """Return writable storage for `needed` steps that holds the first `count`: the current one, or a new one."""
        old = self.storage
        if torch.compiler.is_compiling():
            if needed <= old.shape[-2]:
                return old
            # Allocate the whole capacity at once, so that the compiled graph sees one size from now on.
            storage = old.new_empty((*old.shape[:-2], capacity, old.shape[-1]))
        elif needed <= old.shape[-2] and not old.is_inference():
            return old
        else:
            with torch.inference_mode(False):  # an inference tensor could not be written outside inference mode
                storage = old.new_empty(
                    (*old.shape[:-2], min(capacity, max(2 * needed, _MIN_STORAGE_STEPS)), old.shape[-1])
                )
        storage.narrow(-2, 0, count).copy_(old.narrow(-2, 0, count))
        return storage


def _is_traced() -> bool:
    return torch.compiler.is_compiling() or private.is_intercepted()


def _unversioned_prefix(storage: Tensor, count: int) -> Tensor:
    """Return a view of the first `count` steps that has its own version counter.

    Autograd raises if a saved tensor's version has changed. Writing later steps changes the storage's version, but not
    this view's.
    """
    return storage.narrow(-2, 0, count).data


class _CatInPlace(torch.autograd.Function):
    """Acts as `torch.cat([earlier, new], -2)` for autograd, where the storage already holds the result.

    The storage is passed inside a list, so that autograd does not treat it as an input.
    """

    @staticmethod
    def forward(ctx: Any, earlier: Tensor | None, new: Tensor, storage: list[Tensor], count: int) -> Tensor:
        ctx.sizes = count, new.shape[-2]
        return _unversioned_prefix(storage[0], sum(ctx.sizes))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        earlier, new = grad.split(ctx.sizes, -2)
        # The gradient of `new` is cloned, because a view would hold on to all of `grad` until autograd has used it.
        return (
            earlier if ctx.needs_input_grad[0] else None,
            new.clone() if ctx.needs_input_grad[1] else None,
            None,
            None,
        )


_apply_cat_in_place = private.direct_apply(_CatInPlace)
