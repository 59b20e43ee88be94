"""Running a call on its backend, with autograd, written once for every op.

A call takes one of three routes:

- ordinary differentiable PyTorch, for the backends "torch" and "reference";
- the registered op `torch.ops.fastmc.<name>`, whenever something is tracing or intercepting torch;
- otherwise straight to the launcher, since the dispatcher costs as much as a small kernel.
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
from fastmc.ops.arguments import autocast_dtype
from fastmc.ops.launching import Launch, with_masks_copied
from fastmc.ops.packing import run_padded
from fastmc.ops.planning import Builder, PlannedOp, Runner
from fastmc.ops.registration import RegisteredOp

_PLAIN = (Tensor, torch.nn.Parameter)
_HALVES = (torch.float16, torch.bfloat16)
_LAYOUT_FIELDS = ("autocast", "batch_sizes", "packed_batch")  # these are settled before the reference is called
_CALLERS_MAY_CHANGE = ("mask", "reset", "cu_seq_q", "cu_seq_k")
_Result = TypeVar("_Result")
Grads = Sequence[Tensor | None]


def _without_autocast(x: Tensor, function: Callable[..., _Result], *args: Any, **options: Any) -> _Result:
    """`function(*args, **options)` with autocast off for the device of `x`."""
    if autocast_dtype(x) is None:
        return function(*args, **options)
    with private.autocast_off(x.device):
        return function(*args, **options)


def _is_plain(tensors: Iterable[Tensor | None]) -> bool:
    """Whether nothing is watching torch's dispatcher, and the tensors' memory holds their values."""
    if torch.compiler.is_compiling() or private.is_intercepted():
        return False
    return all(x is None or (type(x) in _PLAIN and not x.is_neg() and not private.is_lazy_zero(x)) for x in tensors)


class FusedOp(PlannedOp):
    """One op on every backend.

    Args:
        name: the op's name in every layer.
        call_type: its tuple in `backends.calls`.
        build: checks the op's arguments, and builds its call.
        shapes: the shapes of a call's outputs.
        flops: the operations in the products of a call's forward pass, padding included, as torch counts them.
        follow_layout: lay the first output out as the first input.
        needs_second_order: whether "torch" runs a call on a kernel that has no second derivative.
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
        self.mask_positions = [
            position for position, field in enumerate(self.fields) if field.endswith(_CALLERS_MAY_CHANGE)
        ]
        self.registered = RegisteredOp(self)

    def runner(self, call: Any, backend: str, plain: bool) -> Runner:
        tensors = call[: self.tensor_count]
        if backend == "reference" or (not plain and private.is_transformed(tensors)):
            return self.run_reference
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
        if getattr(call, "packed_batch", 0):
            return run_padded(self.run_reference, call)
        widened = [x.float() if isinstance(x, Tensor) and x.dtype in _HALVES else x for x in self._for_autograd(call)]
        fields = {name: x for name, x in zip(self.fields, widened, strict=True) if name not in _LAYOUT_FIELDS}
        return [y.to(dtype_of(call)) for y in _without_autocast(call[0], self.reference, **fields)]

    def _run_stock(self, call: Any) -> list[Tensor]:
        outputs: list[Tensor] = _without_autocast(call[0], self.stock, self._for_autograd(call))
        return outputs

    def _train_stock(self, call: Any) -> Sequence[Tensor]:
        call = self._for_autograd(call)
        outputs = _without_autocast(call[0], self.stock, call)
        results: Sequence[Tensor] = _apply_second_order(self, call, *call[: self.tensor_count], *outputs)
        return results

    def _for_autograd(self, call: Any) -> Any:
        """The call with masks that autograd may save."""
        if not torch.is_grad_enabled() or torch.compiler.is_compiling() or private.is_transformed(call):
            return call
        return self.call_type._make(with_masks_copied(call, self.mask_positions))

    # Autograd, shared by the direct route and the registered op.

    def remember(self, ctx: Any, launch: Launch, call: Any, outputs: Sequence[Tensor], saved: Sequence[Tensor]) -> None:
        ctx.set_materialize_grads(False)
        ctx.launch, ctx.options = launch, call[self.tensor_count :]
        tensors = with_masks_copied(call, self.mask_positions)[: self.tensor_count]
        ctx.save_for_backward(*tensors, *launch.for_backward(outputs, saved))

    def differentiate(self, ctx: Any, output_grads: Grads, wanted: Sequence[bool], has_saved: bool = True) -> Grads:
        """The gradient of each tensor field, or None where it is not wanted."""
        tensors, launch = ctx.saved_tensors, ctx.launch
        call = tuple.__new__(self.call_type, tensors[: self.tensor_count] + ctx.options)
        saved, output_grads = tensors[self.tensor_count :], tuple(output_grads)
        compiling = torch.compiler.is_compiling()
        plain = not compiling and not private.is_intercepted() and signature(tensors, output_grads) is not None
        if torch.is_grad_enabled() or (not plain and _is_mapped(output_grads, compiling)):
            return self.differentiate_reference(call, output_grads, wanted)
        if has_saved and (plain or _is_plain([*tensors, *output_grads])):
            with private.profiled(f"{self.label}_backward"):
                return launch.backward(call, saved, output_grads, wanted)  # type: ignore[no-any-return]
        if not has_saved:  # a graph that was traced without gradients is being trained
            results, count = self.registered.forward(call, launch.backend, True), len(output_grads)
            saved = launch.for_backward(results[:count], results[count:])
        return self.registered.backward(call, launch.backend, saved, output_grads, wanted)

    def differentiate_reference(self, call: Any, output_grads: Grads, wanted: Sequence[bool]) -> Grads:
        with torch.enable_grad():
            # Aliases keep the fields' gradients apart when one tensor fills several.
            tensors = [x.view_as(x) if want else x for x, want in zip(call, wanted, strict=False)]
            outputs = self.run_reference(self.call_type._make([*tensors, *call[self.tensor_count :]]))
            pairs = [
                (y, torch.zeros_like(y) if grad is None else grad)
                for y, grad in zip(outputs, output_grads, strict=True)
                if y.requires_grad
            ]
        inputs = [x for x, want in zip(tensors, wanted, strict=True) if want]
        reached, grads = zip(*pairs, strict=True)
        differentiate = partial(torch.autograd.grad, create_graph=torch.is_grad_enabled(), materialize_grads=True)
        found = iter(_without_autocast(call[0], differentiate, reached, inputs, grads))
        return [next(found) if want else None for want in wanted]


def _is_mapped(output_grads: Grads, compiling: bool) -> bool:
    """Whether backward runs under `torch.func`, or for a batch of gradients."""
    present = [grad for grad in output_grads if grad is not None]
    return private.is_transformed(present) or (not compiling and any(map(private.is_batched, present)))


class _Kernel(torch.autograd.Function):
    """The direct route. Its inputs are the launch, the call, and then the call's tensors again for autograd to see."""

    @staticmethod
    def forward(ctx: Any, launch: Launch, call: Any, *_: Tensor | None) -> tuple[Tensor, ...]:
        outputs, saved = launch.forward(call, True)
        launch.op.remember(ctx, launch, call, outputs, saved)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor | None) -> Any:
        return None, None, *ctx.launch.op.differentiate(ctx, output_grads, ctx.needs_input_grad[2:])


class _SecondOrder(torch.autograd.Function):
    """Passes stock torch's outputs on. If their gradient is to be differentiated again, the reference supplies it.

    Its inputs are the op, the call, the call's tensors and the outputs.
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


_apply_kernel, _apply_second_order = private.direct_apply(_Kernel), private.direct_apply(_SecondOrder)


def _train(launch: Launch, call: Any) -> Sequence[Tensor]:
    outputs: Sequence[Tensor] = _apply_kernel(launch, call, *call[: launch.op.tensor_count])
    return outputs
