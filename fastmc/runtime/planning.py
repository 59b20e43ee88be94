"""The path of every call: check its arguments, choose its backend, and cache the outcome for later calls like it.

Checking and choosing take longer than a small kernel does, but they depend only on the call's *signature*: the devices,
dtypes, shapes and strides of its tensors, its options, and the settings that affect the choice. Their cached outcome is
a *plan*. A plan holds no tensor, so weights and masks are read afresh on every call.
"""

import inspect
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fastmc import exporting, private, tracing
from fastmc.backends.signature import SignatureCache, signature
from fastmc.runtime import autograd, choosing, in_graph
from fastmc.runtime.arguments import Arguments, Conversion, autocast_dtype
from fastmc.runtime.launching import Launch
from fastmc.runtime.record import OpRecord, Runner
from fastmc.runtime.registration import RegisteredOp
from fastmc.runtime.routes import runner
from fastmc.weights import has_frozen


class _Plan(NamedTuple):
    """How to build and run a call from the op's arguments without checking them again."""

    autocast: torch.dtype | None  # the plan is valid only under this autocast dtype
    constants: tuple[Any, ...]  # the fields that do not come from a tensor argument
    select_fields: Callable[[tuple[Any, ...]], tuple[Any, ...]]  # maps arguments + constants to the call's fields
    conversions: tuple[tuple[int, Conversion], ...]  # a field's position, and a function to apply to it
    run: Runner


def _has_tensor(value: object) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, tuple) and any(map(_has_tensor, value)))


def _settings() -> tuple[Any, ...]:
    return choosing.request.name, torch.is_grad_enabled(), private.is_deterministic()


class Op:
    """An op that caches a plan for each signature.

    Call it with the arguments of its record's builder, by position. It returns a sequence of outputs.
    """

    def __init__(self, record: OpRecord) -> None:
        self.record, self.call_type = record, record.call_type
        self._positions = {name: index for index, name in enumerate(inspect.signature(record.build).parameters)}
        # False marks a signature that has been seen, but has no plan.
        self._plans: SignatureCache[_Plan | Literal[False]] = SignatureCache()
        if record.has_backward:
            autograd.make_differentiable(RegisteredOp(record, in_graph.launcher))

    def __call__(self, *arguments: Any) -> Sequence[Tensor]:
        if torch.compiler.is_compiling() or private.is_intercepted():  # a tracer must see the builder's conversions
            if torch.compiler.is_dynamo_compiling() and has_frozen(arguments):  # A graph cannot hold such a weight.
                return torch.compiler.disable(self.__call__)(*arguments)  # type: ignore[no-any-return]
            call, _ = self.record.build(*arguments)
            if tracing.exporter():
                return exporting.run(self.record.name, self.record.exported, call)
            return runner(self.record, call, choosing.choose(self.record.name, call).backend, False)(call)

        key = signature(arguments, _settings())
        plan = self._plans.get(key)
        if not plan or plan.autocast is not autocast_dtype(arguments[0]):
            call, run = self._check_and_choose(key, arguments, is_repeat=plan is not None)
        else:
            fields: Any = plan.select_fields(arguments + plan.constants)
            if plan.conversions:
                fields = list(fields)
                for position, convert in plan.conversions:
                    fields[position] = convert(fields[position])
            # `tuple.__new__` is faster than the named tuple's own constructor, which is Python code.
            call, run = tuple.__new__(self.call_type, fields), plan.run
        if private.is_profiling():
            with torch.profiler.record_function(self.record.label):
                return run(call)
        return run(call)

    def direct_launch(self, arguments: tuple[Any, ...]) -> tuple[Any, Launch] | None:
        """If a plan passes these arguments unchanged to a launcher, for inference, return the call and its launch."""
        if private.is_intercepted():
            return None
        plan = self._plans.get(signature(arguments, _settings()))
        if not plan or plan.conversions or plan.autocast is not autocast_dtype(arguments[0]):
            return None
        launch = getattr(plan.run, "__self__", None)  # Such a plan runs `Launch.infer`.
        return (self.call_type(*plan.select_fields(arguments + plan.constants)), launch) if launch else None

    def _check_and_choose(self, key: bytes | None, arguments: tuple[Any, ...], is_repeat: bool) -> tuple[Any, Runner]:
        """Check the arguments and choose a backend, for a call that has no plan. Return the call and its runner.

        A plan is made only on the second call with a signature. The first call is just noted, because many signatures
        never come again: a decoder's key length grows with every step.
        """
        call, check = self.record.build(*arguments)
        run = runner(
            self.record, call, choosing.choose(self.record.name, call, explain=not is_repeat).backend, key is not None
        )
        plan = self._make_plan(arguments, call, check, run) if is_repeat else None
        self._plans.keep(key, plan or False)
        return call, run

    def _make_plan(self, arguments: tuple[Any, ...], call: Any, check: Arguments, run: Runner) -> _Plan | None:
        """Work out where each field of `call` came from, so that later calls can skip the builder.

        Return None if the builder changed a tensor other than through `Arguments.convert`, since a plan could not
        repeat that.
        """
        names, positions = self.call_type._fields, self._positions
        values = {name: arguments[position] for name, position in positions.items()}
        conversions = []  # Follow each argument through its conversions, to the value that the call should hold.
        for name, source, function, result in check.conversions:
            if name not in names or source is not values.get(name):
                return None
            conversions.append((names.index(name), function))
            values[name] = result

        constants: list[Any] = []
        sources = []  # the index of each field in arguments + constants
        for name, field in zip(names, call, strict=True):
            value = values.pop(name, None)
            has_tensor = _has_tensor(field) or _has_tensor(value)
            if has_tensor and field is not value:
                return None
            if has_tensor and name in positions:
                sources.append(positions[name])
            else:  # an option, or a tensor that a conversion creates, such as the dropout seed
                sources.append(len(arguments) + len(constants))
                constants.append(None if has_tensor else field)
        # A tensor that is left over was a scalar option. The signature does not hold its value, which may change.
        if any(map(_has_tensor, values.values())):
            return None
        return _Plan(autocast_dtype(arguments[0]), tuple(constants), itemgetter(*sources), tuple(conversions), run)
