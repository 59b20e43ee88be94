"""Registers each op with torch, as `torch.ops.fastmc.<name>` and `torch.ops.fastmc.<name>_backward`.

`torch.compile`, `torch.export`, dispatch modes and tensor subclasses see an op only if it is registered. The schemas
are derived from the call's fields and from `released.py`. The registered ops are not public, and do not check their
arguments.
"""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, get_type_hints

import torch
from torch import Tensor

from fastmc import backends, private
from fastmc.backends.interface import Launcher
from fastmc.backends.signature import SignatureCache, signature
from fastmc.runtime import released
from fastmc.runtime.launching import Launch
from fastmc.runtime.record import OpRecord

_SCHEMA_TYPES: dict[Any, str] = {Tensor: "Tensor", Tensor | None: "Tensor?", bool: "bool", int: "int", float: "float"}
_SCHEMA_TYPES[tuple[Tensor, ...]] = "Tensor[]"
# These lengths change with every batch. Declaring them as SymInt lets one compiled graph serve all their values.
_SYMBOLIC_FIELDS = ("max_q", "max_k")
_FORWARD_EXTRAS = ("str backend", "bool training")
_BACKWARD_EXTRAS = ("str backend", "Tensor[] saved", "Tensor?[] output_grads", "bool[] wanted")
_FORWARD_EXTRA_COUNT, _BACKWARD_EXTRA_COUNT = len(_FORWARD_EXTRAS), len(_BACKWARD_EXTRAS)
_FLOP_FORMULAS: dict[Any, Callable[..., int]] = {}
REGISTERED: dict[str, "RegisteredOp"] = {}
Grads = Sequence[Tensor | None]


def _register(name: str, parameters: Sequence[str], body: Callable[..., list[Tensor]]) -> Any:
    """Define an op. `body` is its implementation with `run=True`, and its fake implementation with `run=False`."""
    tags = torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides
    released.library.define(f"{name}({', '.join(parameters)}) -> Tensor[]", tags=tags)
    released.library.impl(name, partial(body, run=True), "CompositeExplicitAutograd")
    torch.library.register_fake(f"fastmc::{name}", partial(body, run=False), lib=released.library)
    return getattr(torch.ops.fastmc, name).default


class RegisteredOp:
    """The registered forward and backward ops of one record.

    Stored graphs pass arguments by position, so each schema has three parts, in this order:

    - the call's fields at the time when the op was first released;
    - the extra arguments: `backend` and `training` for forward, or `backend`, `saved`, `output_grads` and `wanted` for
      backward;
    - the fields that were added later, each with a default.

    `find_launcher` maps the record and the `backend` argument to the launcher that the ops run.
    """

    def __init__(self, op: OpRecord, find_launcher: Callable[[OpRecord, str], Launcher]) -> None:
        self._find_launcher = find_launcher
        hints = get_type_hints(op.call_type)
        optional = {field: None for field, hint in hints.items() if hint == Tensor | None}
        self.op, self._defaults = op, optional | op.call_type._field_defaults
        self._implied = released.IMPLIED.get(op.name, {})
        required = [field for field in op.fields if field not in self._implied and field not in self._defaults]
        self._released_fields = released.FIELDS[op.name].split() if op.name in released.FIELDS else op.fields
        self._newer_fields = [
            field for field in op.fields if field not in self._released_fields and field not in self._implied
        ]
        if missing := [field for field in required if field not in self._released_fields]:
            raise ImportError(f"{op.call_type.__name__}.{missing[0]} needs a default, since stored graphs lack it")
        self._launches: SignatureCache[Launch] = SignatureCache()

        types = {field: _SCHEMA_TYPES.get(hint, "str") for field, hint in hints.items()}
        types |= {field: "SymInt" for field in _SYMBOLIC_FIELDS if field in types}
        leading = [f"{types[field]} {field}" for field in self._released_fields]
        trailing = [f"{types[field]} {field}={_schema_literal(self._defaults[field])}" for field in self._newer_fields]
        self.argument_names = [*self._released_fields, "backend", "training", *self._newer_fields]
        name = released.RENAMED.get(op.name, op.name)
        self.forward_op = _register(name, [*leading, *_FORWARD_EXTRAS, *trailing], self._forward)
        self.backward_op = _register(f"{name}_backward", [*leading, *_BACKWARD_EXTRAS, *trailing], self._backward)
        REGISTERED[op.name] = self
        _FLOP_FORMULAS[self.forward_op.overloadpacket] = self._forward_flops
        _FLOP_FORMULAS[self.backward_op.overloadpacket] = self._backward_flops

    def register_autograd(self, backward: Callable[..., Any], set_up: Callable[..., None]) -> None:
        torch.library.register_autograd(self.forward_op, backward, setup_context=set_up, lib=released.library)

    def new_launch(self, call: Any, backend: str) -> Launch:
        return Launch(self.op, backend, call, self._find_launcher(self.op, backend))

    def parse_forward(self, arguments: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
        return self._parse(arguments, _FORWARD_EXTRA_COUNT)

    def _forward_flops(self, *arguments: Any, **_: Any) -> int:
        return self.op.flops(self.parse_forward(arguments)[0])

    def _backward_flops(self, *arguments: Any, **_: Any) -> int:
        """Each matrix product in forward needs two in backward, one for each operand."""
        return 2 * self.op.flops(self._parse(arguments, _BACKWARD_EXTRA_COUNT)[0])

    def arguments(self, call: Any, *extras: Any) -> list[Any]:
        """Return the positional arguments of either op, for a call and that op's extra arguments."""
        leading = [getattr(call, name) for name in self._released_fields]
        leading = [list(x) if isinstance(x, tuple) else x for x in leading]
        return [*leading, *extras, *(getattr(call, name) for name in self._newer_fields)]

    def _parse(self, arguments: Sequence[Any], extra_count: int) -> tuple[Any, Sequence[Any]]:
        """Split an op's positional arguments into the call and the extra arguments. This is the inverse of `arguments`.

        The dispatcher leaves out the trailing arguments that have their default values.
        """
        count = len(self._released_fields)
        fields = self._defaults | dict(zip(self._released_fields, arguments, strict=False))
        fields.update(zip(self._newer_fields, arguments[count + extra_count :], strict=False))
        fields = {name: tuple(x) if isinstance(x, list) else x for name, x in fields.items()}
        implied = {name: infer(fields) for name, infer in self._implied.items()}
        return self.op.call_type(**fields, **implied), arguments[count : count + extra_count]

    # These methods go through the dispatcher.

    def forward(self, call: Any, backend: str, training: bool) -> Sequence[Tensor]:
        """Return the outputs, followed by the tensors saved for backward."""
        if not torch.compiler.is_compiling():
            private.teach_flop_counters(_FLOP_FORMULAS)
        results: Sequence[Tensor] = self.forward_op(*self.arguments(call, backend, training))
        return results

    def run(self, call: Any, backend: str, training: bool) -> Sequence[Tensor]:
        """Return the outputs alone."""
        return self.forward(call, backend, training)[: len(self.op.shapes(call))]

    def backward(
        self, call: Any, backend: str, saved: Sequence[Tensor], output_grads: Grads, wanted: Sequence[bool]
    ) -> Grads:
        if not torch.compiler.is_compiling():
            private.teach_flop_counters(_FLOP_FORMULAS)
        grads = iter(self.backward_op(*self.arguments(call, backend, list(saved), list(output_grads), list(wanted))))
        return [next(grads) if want else None for want in wanted]

    # The dispatcher calls these methods. With `run=False` the tensors are fake, so results are only allocated.

    def _launch(self, call: Any, backend: str) -> Launch:
        key = signature(call, backend)
        if (launch := self._launches.get(key)) is None:
            # A stored graph may be run on another device than the one that it was traced for.
            if backend in backends.KERNELS and (decline := backends.KERNELS[backend].declines(call[0].device)):
                raise ValueError(
                    f"{self.op.name}: this graph was traced for the {backend!r} backend, but {decline.reason}"
                )
            self._launches.keep(key, launch := self.new_launch(call, backend))
        return launch

    def _forward(self, *arguments: Any, run: bool) -> list[Tensor]:
        call, (backend, training) = self.parse_forward(arguments)
        if run:
            # The saved tensors are results of this op, so tools such as `opcheck` compare them. The kernels leave their
            # padding unwritten, so they are zeroed first. On a GPU that costs launches, so it is done only in
            # deterministic mode, where torch fills new memory too.
            clear = backend == "cpu" or torch.are_deterministic_algorithms_enabled()
            outputs, saved = self._launch(call, backend).forward(call, training, clear=clear)
        else:
            outputs, saved = self.new_launch(call, backend).allocate(call, training)
        return outputs + saved

    def _backward(self, *arguments: Any, run: bool) -> list[Tensor]:
        call, (backend, saved, output_grads, wanted) = self._parse(arguments, _BACKWARD_EXTRA_COUNT)
        if run:
            # The dispatcher materialises lazily zero or negated tensors, except in a list of optional tensors.
            output_grads = [None if x is None or private.is_lazy_zero(x) else x.resolve_neg() for x in output_grads]
            grads = self._launch(call, backend).backward(call, saved, output_grads, wanted)
        else:
            grads = self.new_launch(call, backend).allocate_grads(call, wanted)
        return [grad for grad in grads if grad is not None]


def _schema_literal(value: object) -> str:
    """Write a default value in the syntax of a schema."""
    return json.dumps(value) if isinstance(value, str) else str(value)
