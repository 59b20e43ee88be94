"""Allocates a call's outputs and gradients, and passes them to the backend's launcher to fill."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastmc import backends, private
from fastmc.backends.calls import dtype_of
from fastmc.backends.interface import Launcher
from fastmc.reference.masks import unexpanded
from fastmc.runtime.layouts import Layout, contiguous, layout_like
from fastmc.runtime.record import OpRecord


def _allocator(device: torch.device) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]:
    """Return the fastest function that makes an empty tensor on `device` from its sizes, strides and dtype.

    Only plain calls may use it, because a tracer cannot see the fast function for the CPU.
    """
    if device.type == "cpu" and not torch.are_deterministic_algorithms_enabled():
        return private.empty_cpu
    return lambda sizes, strides, dtype: torch.empty_strided(sizes, strides, dtype=dtype, device=device)


class Launch:
    """Runs the calls of one signature on one backend's kernels.

    It works out the layouts of the results once, and holds no tensor, so a plan can cache it. `plain` means that the
    calls' tensors are ordinary ones and that nothing is intercepting torch. A `launcher` replaces the backend's own.
    """

    def __init__(
        self, op: OpRecord, backend: str, call: Any, launcher: Launcher | None = None, *, plain: bool = False
    ) -> None:
        self.op, self.backend, self._launcher = op, backend, launcher or backends.launcher(backend, op.name)
        main, *others = op.shapes(call)
        self.outputs = [op.first_layout(call, main), *map(contiguous, others)]
        self._dtype = dtype_of(call)
        # Comparing symbolic sizes would add guards to a compiled graph, so only concrete ones are compared.
        is_concrete = type(call[0].numel()) is int
        self._like_input = (
            is_concrete and self.outputs == [(call[0].shape, call[0].stride())] and self._dtype == call[0].dtype
        )
        self._empty_cpu = _allocator(call[0].device) if plain and call[0].is_cpu else None
        self._grad_layouts: list[Layout | None] | None = None

    def infer(self, call: Any) -> list[Tensor]:
        """Run forward without saving anything for backward, and return the outputs."""
        if self._empty_cpu:
            outputs = [self._empty_cpu(shape, strides, self._dtype) for shape, strides in self.outputs]
        else:
            # Most calls have one output shaped like their first input. `empty_like` is faster, as it parses no sizes.
            outputs = [torch.empty_like(call[0])] if self._like_input else self.allocate(call, False)[0]
        self._launcher.forward(call, outputs, ())
        return outputs

    def steps_of_inference(self) -> tuple[tuple[tuple[Any, ...], ...], Any, Callable[..., None]]:
        """What `infer` does on a CPU, as data: the allocator's arguments for each output, the allocator, the launch."""
        return tuple((*layout, self._dtype) for layout in self.outputs), self._empty_cpu, self._launcher.forward

    def allocate(self, call: Any, training: bool) -> tuple[list[Tensor], list[Tensor]]:
        """Return empty outputs, and empty tensors for what forward saves if `training` is set."""
        outputs = [self._empty(call[0], layout, self._dtype) for layout in self.outputs]
        return outputs, self._launcher.allocate_saved(call) if training else []

    def _empty(self, like: Tensor, layout: Layout, dtype: torch.dtype) -> Tensor:
        return self._empty_cpu(*layout, dtype) if self._empty_cpu else like.new_empty_strided(*layout, dtype=dtype)

    def forward(self, call: Any, training: bool, *, clear: bool = False) -> tuple[list[Tensor], list[Tensor]]:
        """Run forward, and return the outputs and the saved tensors.

        The kernels leave the padding of the saved tensors unwritten. With `clear`, those tensors are zeroed first.
        """
        outputs, saved = self.allocate(call, training)
        for x in saved if clear else ():
            x.zero_()
        self._launcher.forward(call, outputs, saved)
        return outputs, saved

    def for_backward(self, outputs: Sequence[Tensor], saved: Sequence[Tensor]) -> list[Tensor]:
        """Return the results of forward that this launcher's backward needs."""
        return [*saved, *outputs] if self._launcher.NEEDS_OUTPUTS else [*saved]

    def allocate_grads(self, call: Any, wanted: Sequence[bool]) -> list[Tensor | None]:
        tensors = self.op.tensors(call)
        if self._grad_layouts is None:
            self._grad_layouts = [None if x is None else layout_like(x, x.shape) for x in tensors]
        return [
            self._empty(x, layout, x.dtype) if want and layout else None
            for x, layout, want in zip(tensors, self._grad_layouts, wanted, strict=True)
        ]

    def backward(
        self, call: Any, saved: Sequence[Tensor], output_grads: Sequence[Tensor | None], wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        """Return the gradient of each of the call's tensors, or None where `wanted` is false."""
        grads = self.allocate_grads(call, wanted)
        # The launcher receives the gradients as a call of the same type, so that it can read them by name.
        self._launcher.backward(call, saved, output_grads, self.op.call_of(grads, self.op.options(call)))
        return grads


def _may_save_uncopied(call: Any, mask: Tensor) -> bool:
    """Return whether backward may use the caller's own mask instead of a copy.

    That holds for a float `attn_mask` that needs a gradient. It also holds for one that is larger than the query, in a
    call that SDPA would run on its fused kernels, which do not copy the mask either. If the caller changes such a mask
    before backward, autograd raises, as it does after SDPA.
    """
    if not mask.is_floating_point():
        return False
    if mask.requires_grad:
        return True
    sdpa_fuses = call.query.shape[1] > 1 and call.query.shape[3] == call.value.shape[3]
    sdpa_fuses = sdpa_fuses and not call.need_weights and call.dropout_p == 0
    return bool(sdpa_fuses and unexpanded(mask).numel() > call.query.numel() and not mask.is_inference())


def with_masks_copied(call: Any, positions: Sequence[int]) -> Sequence[Any]:
    """Return the call's fields, with the masks at `positions` replaced by copies that autograd may save.

    A caller may change a mask before backward runs, or may have made it in inference mode. An expanded mask is copied
    at its original size and expanded again.
    """
    positions = [i for i in positions if call[i] is not None and not _may_save_uncopied(call, call[i])]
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
