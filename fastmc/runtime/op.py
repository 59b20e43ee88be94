"""Runs a call on its backend and connects it to autograd. Every op shares this code.

A call takes one of three routes:

- The backends "torch" and "reference" are ordinary PyTorch code, which autograd differentiates by itself.
- If anything is tracing or intercepting torch, the call goes through the registered op `torch.ops.fastmc.<name>`.
- Otherwise the call is *plain*, and goes directly to the backend's launcher. This skips torch's dispatcher, which costs
  as much time as a small kernel.

A call lists its tensors first, so `call[:tensor_count]` is its tensors, and `call[0]` sets its device and dtype.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar, get_type_hints

import torch
from torch import Tensor

from fastmc import backends, private, reference
from fastmc.backends import stock
from fastmc.backends.calls import dtype_of
from fastmc.backends.signature import signature
from fastmc.runtime.arguments import autocast_dtype
from fastmc.runtime.launching import Launch, with_masks_copied
from fastmc.runtime.packing import run_padded
from fastmc.runtime.planning import Builder, PlannedOp, Runner
from fastmc.runtime.registration import RegisteredOp

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_HALVES = (torch.float16, torch.bfloat16)
# The reference does not take these fields, because `run_reference` deals with autocast and packing for it.
_LAYOUT_FIELDS = ("autocast", "batch_sizes", "packed_batch")
# A field whose name ends in one of these is copied for backward, because the caller may change it after the call.
_MASK_SUFFIXES = ("mask", "reset", "cu_seq_q", "cu_seq_k")
_Result = TypeVar("_Result")
Grads = Sequence[Tensor | None]


def _without_autocast(x: Tensor, function: Callable[..., _Result], *args: Any, **options: Any) -> _Result:
    """Call `function` with autocast turned off for the device of `x`."""
    if autocast_dtype(x) is None:
        return function(*args, **options)
    with private.autocast_off(x.device):
        return function(*args, **options)


def _is_plain(tensors: Iterable[Tensor | None]) -> bool:
    """Return whether a launcher may be called directly.

    That needs nothing to be tracing or intercepting torch, and each tensor's memory to hold its actual values.
    """
    if torch.compiler.is_compiling() or private.is_intercepted():
        return False
    return all(
        x is None or (type(x) in _PLAIN_TYPES and not x.is_neg() and not private.is_lazy_zero(x)) for x in tensors
    )


class FusedOp(PlannedOp):
    """One op, which can run on any backend.

    Args:
        name: The op's name, which is also that of its launchers, its reference and its stock implementation.
        call_type: The op's named tuple in `backends.calls`.
        build: The function that checks the op's arguments and builds its call.
        shapes: A function that gives the shapes of a call's outputs.
        flops: A function that counts the floating-point operations in the matrix products of a call's forward pass.
            Padding is included, as in torch's own counts.
        follow_layout: Whether the first output should have the memory layout of the first input.
        needs_second_order: A function that says whether the "torch" backend runs a call on a kernel that has no second
            derivative. The reference then supplies that derivative.
    """

    def __init__(
        self,
        name: str,
        call_type: Any,
        build: Builder,
        *,
        shapes: Callable[[Any], list[tuple[int, ...]]],
        flops: Callable[[Any], int],
        follow_layout: bool = False,
        needs_second_order: Callable[[Any], bool] = lambda call: False,
    ) -> None:
        super().__init__(name, call_type, build)
        self.shapes, self.flops, self.follow_layout = shapes, flops, follow_layout
        self.needs_second_order = needs_second_order
        self.reference, self.stock = getattr(reference, name), getattr(stock, name)
        self.fields: tuple[str, ...] = call_type._fields
        self.tensor_count = sum(hint in (Tensor, Tensor | None) for hint in get_type_hints(call_type).values())
        self.mask_positions = [position for position, field in enumerate(self.fields) if field.endswith(_MASK_SUFFIXES)]
        self.registered = RegisteredOp(self)

    def runner(self, call: Any, backend: str, plain: bool) -> Runner:
        tensors = call[: self.tensor_count]
        if backend == "reference" or (not plain and private.is_transformed(tensors)):
            return self.run_reference  # `torch.func` can transform only ordinary PyTorch code
        training = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
        plain = plain or _is_plain(tensors)
        if getattr(call, "packed_batch", 0) and not (plain and backend in backends.READ_PACKED_ROWS):
            return partial(run_padded, lambda padded: self.runner(padded, backend, plain)(padded))
        if backend == "torch":
            return self._train_stock if training and plain and self.needs_second_order(call) else self._run_stock
        if not plain:
            return partial(self.registered.run, backend=backend, training=training)
        launch = Launch(self, backend, call, plain=True)
        return partial(_train, launch) if training else launch.infer

    def run_reference(self, call: Any) -> list[Tensor]:
        """Run the reference in at least float32, and cast its outputs to the call's dtype."""
        if getattr(call, "packed_batch", 0):
            return run_padded(self.run_reference, call)
        upcast = [
            x.float() if isinstance(x, Tensor) and x.dtype in _HALVES else x for x in self._with_masks_copied(call)
        ]
        fields = {name: x for name, x in zip(self.fields, upcast, strict=True) if name not in _LAYOUT_FIELDS}
        return [y.to(dtype_of(call)) for y in _without_autocast(call[0], self.reference, **fields)]

    def _run_stock(self, call: Any) -> list[Tensor]:
        outputs: list[Tensor] = _without_autocast(call[0], self.stock, self._with_masks_copied(call))
        return outputs

    def _train_stock(self, call: Any) -> Sequence[Tensor]:
        """Run stock torch so that the result can be differentiated twice, even if its kernel cannot."""
        call = self._with_masks_copied(call)
        outputs = _without_autocast(call[0], self.stock, call)
        results: Sequence[Tensor] = _apply_stock(self, call, *call[: self.tensor_count], *outputs)
        return results

    def _with_masks_copied(self, call: Any) -> Any:
        """Return the call with its masks copied, if autograd may save them for backward."""
        if not torch.is_grad_enabled() or torch.compiler.is_compiling() or private.is_transformed(call):
            return call
        return self.call_type._make(with_masks_copied(call, self.mask_positions))

    # The methods below implement autograd, both for plain calls and for the registered op.

    def save_for_backward(
        self, ctx: Any, launch: Launch, call: Any, outputs: Sequence[Tensor], saved: Sequence[Tensor]
    ) -> None:
        """Store in `ctx` what `differentiate` needs: the call, and the tensors that the launcher saved."""
        ctx.set_materialize_grads(False)
        ctx.launch, ctx.options = launch, call[self.tensor_count :]
        tensors = with_masks_copied(call, self.mask_positions)[: self.tensor_count]
        ctx.save_for_backward(*tensors, *launch.for_backward(outputs, saved))

    def differentiate(self, ctx: Any, output_grads: Grads, wanted: Sequence[bool], has_saved: bool = True) -> Grads:
        """Return the gradient of each of the call's tensors, or None where `wanted` is false.

        `has_saved` is false if forward ran without saving anything. That happens when a graph that was traced without
        gradients is trained.
        """
        tensors, launch = ctx.saved_tensors, ctx.launch
        call = tuple.__new__(self.call_type, tensors[: self.tensor_count] + ctx.options)
        saved, output_grads = tensors[self.tensor_count :], tuple(output_grads)
        compiling = torch.compiler.is_compiling()
        plain = not compiling and not private.is_intercepted() and signature(tensors, output_grads) is not None
        if torch.is_grad_enabled() or (not plain and _is_vmapped(output_grads, compiling)):
            # The kernels have no second derivative, and take one gradient at a time.
            return self.differentiate_reference(call, output_grads, wanted)
        if has_saved and (plain or _is_plain([*tensors, *output_grads])):
            with private.profiled(f"{self.label}_backward"):
                return launch.backward(call, saved, output_grads, wanted)  # type: ignore[no-any-return]
        if not has_saved:  # run forward again, this time to save what backward needs
            results, count = self.registered.forward(call, launch.backend, True), len(output_grads)
            saved = launch.for_backward(results[:count], results[count:])
        return self.registered.backward(call, launch.backend, saved, output_grads, wanted)

    def differentiate_reference(self, call: Any, output_grads: Grads, wanted: Sequence[bool]) -> Grads:
        """Compute the same gradients as `differentiate`, by running the reference forward and backward."""
        with torch.enable_grad():
            # One tensor may fill several fields, as in self-attention. A view for each gives each its own gradient.
            tensors = [x.view_as(x) if want else x for x, want in zip(call, wanted, strict=False)]
            outputs = self.run_reference(self.call_type._make([*tensors, *call[self.tensor_count :]]))
            pairs = [
                (y, torch.zeros_like(y) if grad is None else grad)
                for y, grad in zip(outputs, output_grads, strict=True)
                if y.requires_grad
            ]
        inputs = [x for x, want in zip(tensors, wanted, strict=True) if want]
        differentiable_outputs, grads = zip(*pairs, strict=True)
        differentiate = partial(torch.autograd.grad, create_graph=torch.is_grad_enabled(), materialize_grads=True)
        input_grads = iter(_without_autocast(call[0], differentiate, differentiable_outputs, inputs, grads))
        return [next(input_grads) if want else None for want in wanted]


def _is_vmapped(output_grads: Grads, compiling: bool) -> bool:
    """Return whether backward is running under `torch.func`, or on a batch of gradients (`is_grads_batched`)."""
    present = [grad for grad in output_grads if grad is not None]
    return private.is_transformed(present) or (not compiling and any(map(private.is_batched, present)))


class _Kernel(torch.autograd.Function):
    """The autograd function of a plain call.

    Its inputs are the launch, the call, and then the call's tensors again, since autograd does not look inside a tuple.
    """

    @staticmethod
    def forward(ctx: Any, launch: Launch, call: Any, *_: Tensor | None) -> tuple[Tensor, ...]:
        outputs, saved = launch.forward(call, True)
        launch.op.save_for_backward(ctx, launch, call, outputs, saved)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor | None) -> Any:
        return None, None, *ctx.launch.op.differentiate(ctx, output_grads, ctx.needs_input_grad[2:])


class _StockWithDoubleBackward(torch.autograd.Function):
    """Adds a second derivative to a stock kernel that has none.

    Forward passes stock torch's outputs through unchanged, and an ordinary backward passes their gradients back to
    stock torch. With `create_graph=True`, backward differentiates the reference instead.

    Its inputs are the op, the call, the call's tensors, and then stock torch's outputs.
    """

    @staticmethod
    def forward(ctx: Any, op: FusedOp, call: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.op, ctx.options = op, call[op.tensor_count :]
        ctx.save_for_backward(*tensors[: op.tensor_count])
        return tuple(y.detach() for y in tensors[op.tensor_count :])

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor | None) -> Any:
        op = ctx.op
        if not torch.is_grad_enabled():
            return None, None, *[None] * op.tensor_count, *output_grads
        call, wanted = op.call_type._make(ctx.saved_tensors + ctx.options), ctx.needs_input_grad[2:][: op.tensor_count]
        return None, None, *op.differentiate_reference(call, output_grads, wanted), *[None] * len(output_grads)


_apply_kernel, _apply_stock = private.direct_apply(_Kernel), private.direct_apply(_StockWithDoubleBackward)


def _train(launch: Launch, call: Any) -> Sequence[Tensor]:
    outputs: Sequence[Tensor] = _apply_kernel(launch, call, *call[: launch.op.tensor_count])
    return outputs
