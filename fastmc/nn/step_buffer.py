"""A tensor that grows a few steps at a time, as `torch.cat` would make it, in time and memory for the new steps alone.

Steps are only ever written behind the earlier ones. So the tensor that one step saved for its backward pass can share
its memory with all the later ones, and stays right whatever gradient mode they are written in.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastmc import private

_LEAST_ROOM = 16  # steps


class StepBuffer(NamedTuple):
    """The caller keeps the count of steps. They lie along the second last dimension."""

    storage: Tensor  # the steps, and room for more
    history: Tensor | None = None  # the steps as autograd knows them, if they need a gradient

    @classmethod
    def holding(cls, steps: Tensor) -> "StepBuffer":
        """A buffer that owns `steps`. It has no room, so nothing will write to them."""
        return cls(steps.detach(), steps if steps.requires_grad else None)

    def read(self, count: int) -> Tensor:
        if self.history is not None:
            return self.history
        if _is_traced():
            steps = self.storage.narrow(-2, 0, count)
            # A graph cannot hide the later writes from autograd.
            return steps.clone() if torch.is_grad_enabled() else steps
        if self.storage.is_inference() and torch.is_grad_enabled():
            return self.storage.narrow(-2, 0, count).clone()
        return _unwatched(self.storage, count)

    def extended(self, count: int, new: Tensor, capacity: int) -> "StepBuffer":
        """The buffer with `new` after its `count` steps. This one still reads as it did."""
        if _is_traced() and (torch.is_grad_enabled() or not torch.compiler.is_compiling()):
            earlier = self.storage.narrow(-2, 0, count) if self.history is None else self.history
            return StepBuffer.holding(torch.cat([earlier, new], -2))
        end = count + new.shape[-2]
        storage = self._with_room(count, end, capacity)
        needs_grad = torch.is_grad_enabled() and (new.requires_grad or self.history is not None)
        if end > count:  # even an empty write would count as a change to a tensor that `holding` took over
            storage.narrow(-2, count, end - count).copy_(new.detach() if needs_grad else new)
        return StepBuffer(storage, _apply_joined(self.history, new, [storage], count) if needs_grad else None)

    def _with_room(self, count: int, needed: int, capacity: int) -> Tensor:
        old = self.storage
        if torch.compiler.is_compiling():
            if needed <= old.shape[-2]:
                return old
            # All the room at once, so that the graph sees one size from now on.
            storage = old.new_empty((*old.shape[:-2], capacity, old.shape[-1]))
        elif needed <= old.shape[-2] and not old.is_inference():
            return old
        else:
            with torch.inference_mode(False):  # a later step may come in any mode
                storage = old.new_empty((*old.shape[:-2], min(capacity, max(2 * needed, _LEAST_ROOM)), old.shape[-1]))
        storage.narrow(-2, 0, count).copy_(old.narrow(-2, 0, count))
        return storage


def _is_traced() -> bool:
    return torch.compiler.is_compiling() or private.is_intercepted()


def _unwatched(storage: Tensor, count: int) -> Tensor:
    """The first steps, under a version counter of their own, which the writes behind them do not move."""
    return storage.narrow(-2, 0, count).data


class _Joined(torch.autograd.Function):
    """`torch.cat([earlier, new], -2)`, where the storage already holds the result. It comes in a list, unseen."""

    @staticmethod
    def forward(ctx: Any, earlier: Tensor | None, new: Tensor, storage: list[Tensor], count: int) -> Tensor:
        ctx.sizes = count, new.shape[-2]
        return _unwatched(storage[0], sum(ctx.sizes))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        earlier, new = grad.split(ctx.sizes, -2)
        # A view would keep the whole gradient alive until `new`'s turn comes.
        return (
            earlier if ctx.needs_input_grad[0] else None,
            new.clone() if ctx.needs_input_grad[1] else None,
            None,
            None,
        )


_apply_joined = private.direct_apply(_Joined)
