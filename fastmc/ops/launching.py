"""Allocating a call's results, and handing them to its launcher."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fastmc import backends, private
from fastmc.backends.calls import dtype_of
from fastmc.reference.masks import unexpanded

if TYPE_CHECKING:
    from fastmc.ops.fused import FusedOp

Layout = tuple[tuple[int, ...], tuple[int, ...]]  # sizes and strides


def contiguous(shape: Sequence[int]) -> Layout:
    strides, stride = [], 1
    for size in shape[::-1]:
        strides.append(stride)
        stride = stride * size
    return tuple(shape), tuple(strides[::-1])


def _layout_as(model: Tensor, shape: Sequence[int]) -> Layout:
    """The layout of `model` if that is time-major or has its heads inside its length, and otherwise contiguous."""
    strides = model.stride()
    if len(shape) >= 3 and shape[-3] > 1 and shape[-2] > 1 and 0 < strides[-3] < strides[-2]:
        *outer, first, second, width = shape
        inner = (width, first * width, 1)
        return tuple(shape), (first * second * width, *inner) if outer else inner
    return contiguous(shape)


def allocator(device: torch.device) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]:
    """The quickest way to an empty tensor of some sizes, strides and dtype, for a plan that nothing is tracing."""
    if device.type == "cpu" and not torch.are_deterministic_algorithms_enabled():
        return private.empty_cpu
    return lambda sizes, strides, dtype: torch.empty_strided(sizes, strides, dtype=dtype, device=device)


class Launch:
    """How one backend's kernels run the calls of one signature. It holds no tensor.

    With `plain`, their tensors are known to be ordinary ones, and nothing is intercepting torch.
    """

    def __init__(self, op: "FusedOp", backend: str, call: Any, *, plain: bool = False) -> None:
        self.op, self.backend, self._launcher = op, backend, backends.launcher(backend, op.name)
        main, *others = op.shapes(call)
        self.outputs = [_layout_as(call[0], main) if op.follow_layout else contiguous(main), *map(contiguous, others)]
        self._dtype = dtype_of(call)
        # The test for int keeps a symbolic size from gaining a guard.
        is_concrete = type(call[0].numel()) is int
        self._like_input = (
            is_concrete and self.outputs == [(call[0].shape, call[0].stride())] and self._dtype == call[0].dtype
        )
        self._empty_cpu = allocator(call[0].device) if plain and call[0].is_cpu else None
        self._grads: list[Layout | None] | None = None

    def infer(self, call: Any) -> list[Tensor]:
        """The outputs, when no backward pass will follow."""
        if self._empty_cpu:
            outputs = [self._empty_cpu(shape, strides, self._dtype) for shape, strides in self.outputs]
        else:  # the commonest call has one output like its first input, for which torch parses no sizes
            outputs = [torch.empty_like(call[0])] if self._like_input else self.allocate(call, False)[0]
        self._launcher.forward(call, outputs, ())
        return outputs

    def allocate(self, call: Any, training: bool) -> tuple[list[Tensor], list[Tensor]]:
        """Empty outputs, and empty tensors to save for backward."""
        outputs = [self._empty(call[0], layout, self._dtype) for layout in self.outputs]
        return outputs, self._launcher.allocate_saved(call) if training else []

    def _empty(self, beside: Tensor, layout: Layout, dtype: torch.dtype) -> Tensor:
        return self._empty_cpu(*layout, dtype) if self._empty_cpu else beside.new_empty_strided(*layout, dtype=dtype)

    def forward(self, call: Any, training: bool, *, clear: bool = False) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs and the saved tensors. With `clear`, what the kernels skip in the latter is zeros."""
        outputs, saved = self.allocate(call, training)
        for x in saved if clear else ():
            x.zero_()
        self._launcher.forward(call, outputs, saved)
        return outputs, saved

    def for_backward(self, outputs: Sequence[Tensor], saved: Sequence[Tensor]) -> list[Tensor]:
        return [*saved, *outputs] if self._launcher.NEEDS_OUTPUTS else [*saved]

    def allocate_grads(self, call: Any, wanted: Sequence[bool]) -> list[Tensor | None]:
        if self._grads is None:
            self._grads = [None if x is None else _layout_as(x, x.shape) for x in call[: self.op.tensor_count]]
        return [
            self._empty(x, layout, x.dtype) if want and layout else None
            for x, layout, want in zip(call, self._grads, wanted, strict=False)
        ]

    def backward(
        self, call: Any, saved: Sequence[Tensor], output_grads: Sequence[Tensor | None], wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        """The gradient of each tensor field, or None where it is not wanted."""
        grads = self.allocate_grads(call, wanted)
        named = tuple.__new__(self.op.call_type, (*grads, *[None] * (len(call) - len(grads))))
        self._launcher.backward(call, saved, output_grads, named)
        return grads


def _may_be_shared(call: Any, mask: Tensor) -> bool:
    """Whether backward may keep the caller's own mask: a large float one that SDPA would not copy either.

    Autograd then raises if the mask is changed, as it does after SDPA's fused kernels.
    """
    if not mask.is_floating_point():
        return False
    if mask.requires_grad:
        return True
    fused = call.query.shape[1] > 1 and call.query.shape[3] == call.value.shape[3]
    fused = fused and not call.need_weights and call.dropout_p == 0
    return bool(fused and unexpanded(mask).numel() > call.query.numel() and not mask.is_inference())


def with_masks_copied(call: Any, positions: Sequence[int]) -> Sequence[Any]:
    """The call's fields, with copies of its masks. A caller may change a mask, or have made it in inference mode."""
    positions = [i for i in positions if call[i] is not None and not _may_be_shared(call, call[i])]
    if not positions or torch.compiler.is_compiling():
        return call  # type: ignore[no-any-return]
    masks = [unexpanded(call[position]) for position in positions]
    if len(masks) == 1:
        copies = [masks[0].clone()]
    else:
        copies = [torch.empty_like(mask) for mask in masks]
        private.copy_each(copies, masks)
    fields = list(call)
    for position, mask, copy in zip(positions, masks, copies, strict=True):
        fields[position] = copy if mask is call[position] else copy.expand(call[position].shape)
    return fields
