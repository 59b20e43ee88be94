"""Registration, autograd and dispatch, written once for every op.

A call takes one of three routes:

- the reference, as ordinary differentiable PyTorch;
- the registered op `torch.ops.fastmc.<name>`, whenever something is tracing or intercepting torch;
- otherwise straight to the same backend code, since the dispatcher costs as much as a small kernel.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar, get_type_hints

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fastmc import backends, reference
from fastmc.ops.arguments import autocast_dtype

_library = torch.library.Library("fastmc", "FRAGMENT")
_SCHEMA_TYPES = {Tensor: "Tensor", Tensor | None: "Tensor?", str: "str", bool: "bool", int: "int", float: "float"}
_PLAIN = (Tensor, torch.nn.Parameter)
_HALVES = (torch.float16, torch.bfloat16)
_Result = TypeVar("_Result")


def _empty_as(model: Tensor, shape: Sequence[int]) -> Tensor:
    """An empty tensor laid out as `model` if that is time-major or has its heads inside its length."""
    strides = model.stride()
    if len(shape) >= 3 and shape[-3] > 1 and shape[-2] > 1 and 0 < strides[-3] < strides[-2]:
        *outer, first, second, width = shape
        inner = (width, first * width, 1)
        return model.new_empty_strided(shape, (first * second * width, *inner) if outer else inner)
    return model.new_empty(*shape)


def _without_autocast(x: Tensor, function: Callable[..., _Result], *args: Any) -> _Result:
    """`function(*args)` with autocast off for the device of `x`."""
    if autocast_dtype(x) is None:
        return function(*args)
    with torch.autocast(x.device.type, enabled=False):
        return function(*args)


def _transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is active."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def _direct(tensors: Iterable[Tensor | None]) -> bool:
    """Whether nothing is watching torch's dispatcher, and the tensors' memory holds their values."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return False
    for x in tensors:  # noqa: SIM110, as a generator would double the cost
        if x is not None and (type(x) not in _PLAIN or x.is_neg() or x._is_zerotensor()):
            return False
    return True


def _batched(gradients: Iterable[Tensor]) -> bool:
    """Whether these come from `autograd.grad(is_grads_batched=True)`."""
    return not torch.compiler.is_compiling() and any(map(torch._C._functorch.is_legacy_batchedtensor, gradients))


class FusedOp:
    """One op on every backend.

    `call_type` is its tuple in `backends.calls`, with the tensors first, and `shapes` gives a call's
    output shapes. With `follow_layout`, the first output is laid out as the first input.
    """

    def __init__(
        self, name: str, call_type: Any, shapes: Callable[[Any], list[tuple[int, ...]]], follow_layout: bool = False
    ) -> None:
        self.name, self.call_type, self.shapes, self.follow_layout = name, call_type, shapes, follow_layout
        self.reference = getattr(reference, name)
        kinds = {field: _SCHEMA_TYPES[hint] for field, hint in get_type_hints(call_type).items()}
        self.field_count, self.tensor_count = len(kinds), sum("Tensor" in kind for kind in kinds.values())
        fields = ", ".join(f"{kind} {field}" for field, kind in kinds.items())
        self.forward_op = _register(f"{name}({fields}, str backend, bool training)", self._forward_op)
        self.backward_op = _register(
            f"{name}_backward({fields}, str backend, Tensor[] saved, Tensor?[] output_grads, bool[] wanted)",
            self._backward_op,
        )
        torch.library.register_autograd(
            self.forward_op, self._differentiate_op, setup_context=self._remember_op, lib=_library
        )

    def __call__(self, call: Any, width: int) -> Sequence[Tensor]:
        """The call's outputs. `width` is what the GPU kernels' size limit applies to."""
        backend = backends.choose(self.name, call[0].device, call[0].dtype, width)
        if backend == "reference" or _transformed():
            return self.run_reference(call)
        tensors = call[: self.tensor_count]
        training = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
        outputs: Sequence[Tensor]
        if not _direct(tensors):
            outputs = self.forward_op(*call, backend, training)[: len(self.shapes(call))]
        elif training:
            outputs = _Direct.apply(*call, backend, self)
        else:
            outputs = self.forward(call, backend, training)[0]
        return outputs

    def run_reference(self, call: Any) -> list[Tensor]:
        widened = [x.float() if isinstance(x, Tensor) and x.dtype in _HALVES else x for x in call]
        return [y.to(call[0].dtype) for y in _without_autocast(call[0], self.reference, *widened)]

    def forward(
        self, call: Any, backend: str, training: bool, *, run: bool = True, clear: bool = False
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs and the tensors saved for backward. Without `run` they are only allocated."""
        launcher, first = backends.launcher(backend, self.name), call[0]
        main, *others = self.shapes(call)
        outputs = [_empty_as(first, main) if self.follow_layout else first.new_empty(*main)]
        if others:
            outputs += map(first.new_empty, others)
        saved = launcher.allocate_saved(call) if training else []
        if run:
            for x in saved if clear else ():
                x.zero_()
            _without_autocast(first, launcher.forward, call, outputs, saved)
        return outputs, saved

    def backward(
        self,
        call: Any,
        backend: str,
        saved: Sequence[Tensor],
        output_grads: Sequence[Tensor | None],
        wanted: Sequence[bool],
        *,
        run: bool = True,
    ) -> list[Tensor]:
        """The gradients of the wanted fields."""
        grads = [_empty_as(x, x.shape) if want else None for x, want in zip(call, wanted, strict=True)]
        if run:
            _without_autocast(
                call[0],
                backends.launcher(backend, self.name).backward,
                call,
                saved,
                output_grads,
                self.call_type._make(grads),
            )
        return [grad for grad in grads if grad is not None]

    # Autograd, shared by the direct route and the registered op.

    def remember(self, ctx: Any, call: Any, backend: str, outputs: Sequence[Tensor], saved: Sequence[Tensor]) -> None:
        ctx.set_materialize_grads(False)
        ctx.options, ctx.backend = call[self.tensor_count :], backend
        ctx.save_for_backward(*call[: self.tensor_count], *self._for_backward(backend, outputs, saved))

    def _for_backward(self, backend: str, outputs: Sequence[Tensor], saved: Sequence[Tensor]) -> list[Tensor]:
        return [*saved, *outputs] if backends.launcher(backend, self.name).NEEDS_OUTPUTS else [*saved]

    def differentiate(
        self, ctx: Any, output_grads: Sequence[Tensor | None], was_training: bool = True
    ) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        call, saved = self.call_type(*tensors[: self.tensor_count], *ctx.options), tensors[self.tensor_count :]
        output_grads, wanted = output_grads[: len(self.shapes(call))], ctx.needs_input_grad[: self.field_count]
        given = [grad for grad in output_grads if grad is not None]
        if torch.is_grad_enabled() or _transformed() or _batched(given):
            found = self._differentiate_reference(call, output_grads, wanted)
        elif was_training and _direct([*given, *tensors]):
            found = self.backward(call, ctx.backend, saved, output_grads, wanted)
        else:
            if not was_training:  # a graph that was traced without gradients is being trained
                results, count = self.forward_op(*call, ctx.backend, True), len(output_grads)
                saved = self._for_backward(ctx.backend, results[:count], results[count:])
            found = self.backward_op(*call, ctx.backend, list(saved), list(output_grads), list(wanted))
        remaining = iter(found)
        return (*(next(remaining) if want else None for want in wanted), None, None)

    def _differentiate_reference(
        self, call: Any, output_grads: Sequence[Tensor | None], wanted: Sequence[bool]
    ) -> Sequence[Tensor]:
        with torch.enable_grad():
            # Aliases keep the fields' gradients apart when one tensor fills several.
            call = [x.view_as(x) if want else x for x, want in zip(call, wanted, strict=True)]
            pairs = [
                (y, torch.zeros_like(y) if grad is None else grad)
                for y, grad in zip(self.run_reference(call), output_grads, strict=True)
                if y.requires_grad
            ]
        inputs = [x for x, want in zip(call, wanted, strict=True) if want]
        outputs, grads = zip(*pairs, strict=True)
        differentiate = partial(torch.autograd.grad, create_graph=torch.is_grad_enabled(), materialize_grads=True)
        return _without_autocast(call[0], differentiate, outputs, inputs, grads)

    # The registered ops, whose arguments are the call's fields followed by their own.

    def _forward_op(self, *args: Any, run: bool) -> list[Tensor]:
        *fields, backend, training = args
        call = self.call_type(*fields)
        # A traced graph can outlive the device that it was traced on.
        if run and (reason := backends.backend(backend).refusal(call[0].device)):
            raise ValueError(f"{self.name}: this graph was traced for the {backend!r} backend, but {reason}")
        # Saved tensors are outputs here, so what a kernel skips must not be left as garbage.
        outputs, saved = self.forward(call, backend, training, run=run, clear=True)
        return outputs + saved

    def _backward_op(self, *args: Any, run: bool) -> list[Tensor]:
        *fields, backend, saved, output_grads, wanted = args
        # The dispatcher gives other lazy tensors their memory, but not those in a list of optional ones.
        output_grads = [None if x is None or x._is_zerotensor() else x.resolve_neg() for x in output_grads]
        return self.backward(self.call_type(*fields), backend, saved, output_grads, wanted, run=run)

    def _remember_op(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        *fields, backend, ctx.was_training = inputs
        call = self.call_type(*fields)
        count = len(self.shapes(call))
        ctx.mark_non_differentiable(*output[count:])
        self.remember(ctx, call, backend, output[:count], output[count:])

    def _differentiate_op(self, ctx: Any, output_grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        return self.differentiate(ctx, output_grads, ctx.was_training)


def _register(signature: str, body: Callable[..., list[Tensor]]) -> Any:
    name = _library.define(
        f"{signature} -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
    )
    _library.impl(name, partial(body, run=True), "CompositeExplicitAutograd")
    torch.library.register_fake(f"fastmc::{name}", partial(body, run=False), lib=_library)
    return getattr(torch.ops.fastmc, name).default


class _Direct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, ...]:
        *fields, backend, op = args
        ctx.op, call = op, op.call_type(*fields)
        outputs, saved = op.forward(call, backend, True)
        op.remember(ctx, call, backend, outputs, saved)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor | None) -> Any:
        return ctx.op.differentiate(ctx, output_grads)
