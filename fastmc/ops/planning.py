"""The path of every call: check it, choose its backend, and keep the outcome for the next call like it.

A plan is what follows from a call's signature: the shapes, strides and dtypes of its tensors, its options, and the
settings that affect the choice. It holds no tensor, so weights and masks are read afresh on every call.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fastmc import backends, exporting, private, tracing
from fastmc.backends.signature import SignatureCache, signature
from fastmc.ops.arguments import Arguments, Conversion, autocast_dtype

Runner = Callable[[Any], Sequence[Tensor]]
# Takes an op's arguments, and returns the checked call and the `Arguments` that checked it. A parameter that
# becomes a tensor field of the call has that field's name.
Builder = Callable[..., tuple[Any, Arguments]]


class _Plan(NamedTuple):
    autocast: torch.dtype | None  # the region that the plan was made in
    constants: tuple[Any, ...]  # the fields that do not come from a tensor argument
    pick: Callable[[tuple[Any, ...]], tuple[Any, ...]]  # the call's fields, from the arguments and the constants
    conversions: tuple[tuple[int, Conversion], ...]  # each is applied to the field at that position
    run: Runner


def _has_tensor(value: object) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, tuple) and any(map(_has_tensor, value)))


class PlannedOp(ABC):
    """An op that is called with the arguments of its builder, in order, and returns a list of outputs."""

    def __init__(self, name: str, call_type: Any, build: Builder) -> None:
        self.name, self.call_type, self.build = name, call_type, build
        self.label = f"fastmc::{name}"
        self._positions = {parameter: index for index, parameter in enumerate(inspect.signature(build).parameters)}
        self._plans: SignatureCache[_Plan | Literal[False]] = SignatureCache()

    @abstractmethod
    def runner(self, call: Any, backend: str, plain: bool) -> Runner:
        """A function that runs calls like this one on `backend`.

        With `plain`, their tensors are known to be ordinary ones, and nothing is intercepting torch.
        """

    def __call__(self, *arguments: Any) -> Sequence[Tensor]:
        if torch.compiler.is_compiling() or private.is_intercepted():
            call, _ = self.build(*arguments)
            if tracing.exporter():
                return exporting.run(self.name, call)
            return self.runner(call, backends.choose(self.name, call).backend, False)(call)

        settings = backends.request.name, torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled()
        key = signature(arguments, settings)
        plan = self._plans.get(key)
        if not plan or plan.autocast is not autocast_dtype(arguments[0]):
            call, run = self._plan(key, arguments, is_repeat=plan is not None)
        else:
            fields: Any = plan.pick(arguments + plan.constants)
            if plan.conversions:
                fields = list(fields)
                for position, convert in plan.conversions:
                    fields[position] = convert(fields[position])
            call, run = tuple.__new__(self.call_type, fields), plan.run
        if private.is_profiling():
            with torch.profiler.record_function(self.label):
                return run(call)
        return run(call)

    def _plan(self, key: bytes | None, arguments: tuple[Any, ...], is_repeat: bool) -> tuple[Any, Runner]:
        """Check the arguments and choose a backend.

        A signature's first call is only noted, since a decoder's lengths never come again. Its second keeps a plan.
        """
        call, check = self.build(*arguments)
        run = self.runner(call, backends.choose(self.name, call, explain=not is_repeat).backend, key is not None)
        recipe = self._recipe(arguments, call, check) if is_repeat else None
        self._plans.keep(key, _Plan(autocast_dtype(arguments[0]), *recipe, run) if recipe else False)
        return call, run

    def _recipe(self, arguments: tuple[Any, ...], call: Any, check: Arguments) -> tuple[Any, Any, Any] | None:
        """A plan's constants, pick and conversions. None if the builder did anything to a tensor but `convert` it."""
        names, positions = self.call_type._fields, self._positions
        values = {name: arguments[position] for name, position in positions.items()}
        conversions = []
        for name, source, function, result in check.conversions:
            if name not in names or source is not values.get(name):
                return None
            conversions.append((names.index(name), function))
            values[name] = result

        constants: list[Any] = []
        sources = []
        for name, field in zip(names, call, strict=True):
            value = values.pop(name, None)
            has_tensor = _has_tensor(field) or _has_tensor(value)
            if has_tensor and field is not value:
                return None
            if has_tensor and name in positions:
                sources.append(positions[name])
            else:  # an option, or a tensor that a conversion makes from nothing
                sources.append(len(arguments) + len(constants))
                constants.append(None if has_tensor else field)
        if any(map(_has_tensor, values.values())):  # a scalar came as a tensor, and no signature holds its value
            return None
        return tuple(constants), itemgetter(*sources), tuple(conversions)
