"""An op as `torch.ops.fastmc.<name>` and `<name>_backward`, for the compiler, `torch.export` and dispatch modes.

The schemas follow from the call's definition and from `released`. These ops trust their arguments.
"""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, get_type_hints

import torch
from torch import Tensor

from fastmc import backends, private
from fastmc.backends.signature import SignatureCache, signature
from fastmc.ops import released
from fastmc.ops.launching import Launch

if TYPE_CHECKING:
    from fastmc.ops.fused import FusedOp

_SCHEMA_TYPES = {Tensor: "Tensor", Tensor | None: "Tensor?", bool: "bool", int: "int", float: "float"}
_LENGTHS = ("max_q", "max_k")  # these change with every batch, which must not recompile a graph
_FLOP_FORMULAS: dict[Any, Callable[..., int]] = {}
Grads = Sequence[Tensor | None]


def _register(name: str, parameters: Sequence[str], body: Callable[..., list[Tensor]]) -> Any:
    tags = torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides
    released.library.define(f"{name}({', '.join(parameters)}) -> Tensor[]", tags=tags)
    released.library.impl(name, partial(body, run=True), "CompositeExplicitAutograd")
    torch.library.register_fake(f"fastmc::{name}", partial(body, run=False), lib=released.library)
    return getattr(torch.ops.fastmc, name).default


class RegisteredOp:
    """Each of the two ops takes the released fields, then arguments of its own, then the newer fields."""

    def __init__(self, op: "FusedOp") -> None:
        hints = get_type_hints(op.call_type)
        optional = {field: None for field, hint in hints.items() if hint == Tensor | None}
        self._op, self._defaults = op, optional | op.call_type._field_defaults
        self._implied = released.IMPLIED.get(op.name, {})
        required = [field for field in op.fields if field not in self._implied and field not in self._defaults]
        self._leading = released.FIELDS[op.name].split() if op.name in released.FIELDS else op.fields
        self._trailing = [field for field in op.fields if field not in self._leading and field not in self._implied]
        if lacking := [field for field in required if field not in self._leading]:
            raise ImportError(f"{op.call_type.__name__}.{lacking[0]} needs a default, since stored graphs lack it")
        self._launches: SignatureCache[Launch] = SignatureCache()

        types = {field: _SCHEMA_TYPES.get(hint, "str") for field, hint in hints.items()}
        types |= {field: "SymInt" for field in _LENGTHS if field in types}
        leading = [f"{types[field]} {field}" for field in self._leading]
        trailing = [f"{types[field]} {field}={_literal(self._defaults[field])}" for field in self._trailing]
        self.forward_op = _register(op.name, [*leading, "str backend", "bool training", *trailing], self._forward)
        own = "str backend", "Tensor[] saved", "Tensor?[] output_grads", "bool[] wanted"
        self.backward_op = _register(f"{op.name}_backward", [*leading, *own, *trailing], self._backward)
        torch.library.register_autograd(
            self.forward_op, self._differentiate, setup_context=self._remember, lib=released.library
        )
        # Each product has two more in the backward pass.
        _FLOP_FORMULAS[self.forward_op.overloadpacket] = lambda *args, **_: op.flops(self._parse(args, 2)[0])
        _FLOP_FORMULAS[self.backward_op.overloadpacket] = lambda *args, **_: 2 * op.flops(self._parse(args, 4)[0])

    def arguments(self, call: Any, *own: Any) -> list[Any]:
        """The positional arguments of either op."""
        return [*(getattr(call, name) for name in self._leading), *own, *(getattr(call, x) for x in self._trailing)]

    def _parse(self, arguments: Sequence[Any], own_count: int) -> tuple[Any, Sequence[Any]]:
        """The call and the op's own arguments. The dispatcher leaves out trailing arguments that have their default."""
        count = len(self._leading)
        fields = self._defaults | dict(zip(self._leading, arguments, strict=False))
        fields.update(zip(self._trailing, arguments[count + own_count :], strict=False))
        implied = {name: infer(fields) for name, infer in self._implied.items()}
        return self._op.call_type(**fields, **implied), arguments[count : count + own_count]

    # What the rest of fastmc calls.

    def forward(self, call: Any, backend: str, training: bool) -> Sequence[Tensor]:
        """The outputs, then the saved tensors."""
        if not torch.compiler.is_compiling():
            private.teach_flop_counters(_FLOP_FORMULAS)
        results: Sequence[Tensor] = self.forward_op(*self.arguments(call, backend, training))
        return results

    def run(self, call: Any, backend: str, training: bool) -> Sequence[Tensor]:
        return self.forward(call, backend, training)[: len(self._op.shapes(call))]

    def backward(
        self, call: Any, backend: str, saved: Sequence[Tensor], output_grads: Grads, wanted: Sequence[bool]
    ) -> Grads:
        if not torch.compiler.is_compiling():
            private.teach_flop_counters(_FLOP_FORMULAS)
        found = iter(self.backward_op(*self.arguments(call, backend, list(saved), list(output_grads), list(wanted))))
        return [next(found) if want else None for want in wanted]

    # What the dispatcher calls. Without `run`, the tensors are fake and results are only allocated.

    def _launch(self, call: Any, backend: str) -> Launch:
        key = signature(call, backend)
        if (launch := self._launches.get(key)) is None:
            # A traced graph can outlive the device that it was traced on.
            if reason := backends.refusal(backend, call[0].device):
                raise ValueError(f"{self._op.name}: this graph was traced for the {backend!r} backend, but {reason}")
            self._launches.keep(key, launch := Launch(self._op, backend, call))
        return launch

    def _forward(self, *arguments: Any, run: bool) -> list[Tensor]:
        call, (backend, training) = self._parse(arguments, 2)
        if run:
            # Saved tensors are results here, which tools may compare, and the kernels skip their padding. On a GPU
            # clearing them costs launches, so it is done only where torch fills fresh memory too.
            clear = backend == "cpu" or torch.are_deterministic_algorithms_enabled()
            outputs, saved = self._launch(call, backend).forward(call, training, clear=clear)
        else:
            outputs, saved = Launch(self._op, backend, call).allocate(call, training)
        return outputs + saved

    def _backward(self, *arguments: Any, run: bool) -> list[Tensor]:
        call, (backend, saved, output_grads, wanted) = self._parse(arguments, 4)
        if run:
            # The dispatcher gives other lazy tensors their memory, but not those in a list of optional ones.
            output_grads = [None if x is None or private.is_lazy_zero(x) else x.resolve_neg() for x in output_grads]
            grads = self._launch(call, backend).backward(call, saved, output_grads, wanted)
        else:
            grads = Launch(self._op, backend, call).allocate_grads(call, wanted)
        return [grad for grad in grads if grad is not None]

    def _remember(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        call, (backend, ctx.was_training) = self._parse(inputs, 2)
        launch = Launch(self._op, backend, call)
        count = len(launch.outputs)
        ctx.mark_non_differentiable(*output[count:])
        self._op.remember(ctx, launch, call, output[:count], output[count:])

    def _differentiate(self, ctx: Any, output_grads: Grads) -> tuple[Tensor | None, ...]:
        names = [*self._leading, "backend", "training", *self._trailing][: len(ctx.needs_input_grad)]
        needed, tensor_fields = (
            dict(zip(names, ctx.needs_input_grad, strict=True)),
            self._op.fields[: self._op.tensor_count],
        )
        wanted = [needed.get(field, False) for field in tensor_fields]
        grads = self._op.differentiate(ctx, output_grads[: len(ctx.launch.outputs)], wanted, ctx.was_training)
        by_name = dict(zip(tensor_fields, grads, strict=True))
        return tuple(by_name.get(name) for name in names)


def _literal(value: object) -> str:
    """A default as a schema spells it."""
    return json.dumps(value) if isinstance(value, str) else str(value)
