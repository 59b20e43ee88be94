"""Connects the kernels to autograd, both for plain calls and for the registered ops."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastmc import private
from fastmc.backends.signature import signature
from fastmc.runtime import forms
from fastmc.runtime.launching import Launch, with_masks_copied
from fastmc.runtime.record import OpRecord, Runner
from fastmc.runtime.registration import REGISTERED, RegisteredOp
from fastmc.weights import FrozenWeight

_PLAIN_TYPES = (Tensor, torch.nn.Parameter, FrozenWeight)
Grads = Sequence[Tensor | None]


def is_plain(tensors: Iterable[Tensor | None]) -> bool:
    """Return whether a launcher may be called directly.

    That needs nothing to be tracing or intercepting torch, and each tensor's memory to hold its actual values.
    """
    if torch.compiler.is_compiling() or private.is_intercepted():
        return False
    return all(
        x is None or (type(x) in _PLAIN_TYPES and not x.is_neg() and not private.is_lazy_zero(x)) for x in tensors
    )


def _save(ctx: Any, launch: Launch, call: Any, outputs: Sequence[Tensor], saved: Sequence[Tensor]) -> None:
    """Store in `ctx` what `_differentiate` needs: the call, and the tensors that the launcher saved."""
    op = launch.op
    tensors = op.tensors(with_masks_copied(call, op.mask_positions))
    ctx.set_materialize_grads(False)
    ctx.launch, ctx.options, ctx.count = launch, op.options(call), len(tensors)
    ctx.save_for_backward(*tensors, *launch.for_backward(outputs, saved))


def _differentiate(ctx: Any, output_grads: Grads, wanted: Sequence[bool], has_saved: bool = True) -> Grads:
    """Return the gradient of each of the call's tensors, or None where `wanted` is false.

    `has_saved` is false if forward ran without saving anything. That happens when a graph that was traced without
    gradients is trained.
    """
    tensors, launch, output_grads = ctx.saved_tensors, ctx.launch, tuple(output_grads)
    call, saved = launch.op.call_of(tensors[: ctx.count], ctx.options), tensors[ctx.count :]
    compiling = torch.compiler.is_compiling()
    plain = not compiling and not private.is_intercepted() and signature(tensors, output_grads) is not None
    if torch.is_grad_enabled() or (not plain and _is_vmapped(output_grads, compiling)):
        # The kernels have no second derivative, and take one gradient at a time.
        return _differentiate_reference(launch.op, call, output_grads, wanted)
    if has_saved and (plain or is_plain([*tensors, *output_grads])):
        with private.profiled(f"{launch.op.label}_backward"):
            return launch.backward(call, saved, output_grads, wanted)  # type: ignore[no-any-return]
    registered = REGISTERED[launch.op.name]
    if not has_saved:  # run forward again, this time to save what backward needs
        results, count = registered.forward(call, launch.backend, True), len(output_grads)
        saved = launch.for_backward(results[:count], results[count:])
    return registered.backward(call, launch.backend, saved, output_grads, wanted)


def _differentiate_reference(op: OpRecord, call: Any, output_grads: Grads, wanted: Sequence[bool]) -> Grads:
    """Compute the same gradients as `_differentiate`, by running the reference forward and backward."""
    with torch.enable_grad():
        # One tensor may fill several fields, as in self-attention. A view for each gives each its own gradient.
        tensors = [x.view_as(x) if want else x for x, want in zip(op.tensors(call), wanted, strict=True)]
        outputs = forms.run_reference(op, op.call_of(tensors, op.options(call)))
        pairs = [
            (y, torch.zeros_like(y) if grad is None else grad)
            for y, grad in zip(outputs, output_grads, strict=True)
            if y.requires_grad
        ]
    inputs = [x for x, want in zip(tensors, wanted, strict=True) if want]
    differentiable_outputs, grads = zip(*pairs, strict=True)
    differentiate = partial(torch.autograd.grad, create_graph=torch.is_grad_enabled(), materialize_grads=True)
    input_grads = iter(forms.without_autocast(call[0], differentiate, differentiable_outputs, inputs, grads))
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
        _save(ctx, launch, call, outputs, saved)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor | None) -> Any:
        return None, None, *_differentiate(ctx, output_grads, ctx.needs_input_grad[2:])


class _StockWithDoubleBackward(torch.autograd.Function):
    """Adds a second derivative to a stock kernel that has none.

    Forward passes stock torch's outputs through unchanged, and an ordinary backward passes their gradients back to
    stock torch. With `create_graph=True`, backward differentiates the reference instead.

    Its inputs are the op, the call, the call's tensors, and then stock torch's outputs.
    """

    @staticmethod
    def forward(ctx: Any, op: OpRecord, call: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.op, ctx.options, ctx.count = op, op.options(call), len(op.tensors(call))
        ctx.save_for_backward(*tensors[: ctx.count])
        return tuple(y.detach() for y in tensors[ctx.count :])

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor | None) -> Any:
        if not torch.is_grad_enabled():
            return None, None, *[None] * ctx.count, *output_grads
        call, wanted = ctx.op.call_of(ctx.saved_tensors, ctx.options), ctx.needs_input_grad[2:][: ctx.count]
        return None, None, *_differentiate_reference(ctx.op, call, output_grads, wanted), *[None] * len(output_grads)


class _Frozen(torch.autograd.Function):
    """A call with frozen weights. Its inputs are the runner, the call, and then the call's tensors again."""

    @staticmethod
    def forward(ctx: Any, run: Runner, call: Any, *_: Tensor | None) -> tuple[Tensor, ...]:
        return tuple(run(call))

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        raise RuntimeError(
            "a frozen layer has no backward pass: train the model that was given to fastmc.freeze, "
            "or leave this layer out with `exclude`"
        )


def without_backward(run: Runner, op: OpRecord, call: Any) -> Sequence[Tensor]:
    """Run a call with frozen weights, so that a backward pass through its outputs raises an error."""
    outputs: Sequence[Tensor] = _Frozen.apply(run, call, *op.tensors(call))
    return outputs


_apply_kernel, _apply_stock = private.direct_apply(_Kernel), private.direct_apply(_StockWithDoubleBackward)


def train_kernel(launch: Launch, call: Any) -> Sequence[Tensor]:
    outputs: Sequence[Tensor] = _apply_kernel(launch, call, *launch.op.tensors(call))
    return outputs


def train_stock(op: OpRecord, call: Any) -> Sequence[Tensor]:
    """Run stock torch so that the result can be differentiated twice, even if its kernel cannot."""
    call = forms.safe_to_save(op, call)
    outputs: Sequence[Tensor] = _apply_stock(op, call, *op.tensors(call), *forms.run_stock(op, call))
    return outputs


def make_differentiable(registered: RegisteredOp) -> None:
    op = registered.op

    def set_up(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        call, (backend, ctx.was_training) = registered.parse_forward(inputs)
        launch = registered.new_launch(call, backend)
        count = len(launch.outputs)
        ctx.mark_non_differentiable(*output[count:])
        _save(ctx, launch, call, output[:count], output[count:])

    def backward(ctx: Any, output_grads: Grads) -> tuple[Any, ...]:
        """Return a gradient for each argument of the schema, whose order differs from that of the call's fields."""
        needed = dict(zip(registered.argument_names, ctx.needs_input_grad, strict=False))
        wanted = op.tensors([needed.get(field, False) for field in op.fields])
        grads = _differentiate(ctx, output_grads[: len(ctx.launch.outputs)], wanted, ctx.was_training)
        by_name = dict(zip(op.fields, op.call_of(grads, ()), strict=False))
        return tuple(list(grad) if isinstance(grad := by_name.get(name), tuple) else grad for name in needed)

    registered.register_autograd(backward, set_up)
