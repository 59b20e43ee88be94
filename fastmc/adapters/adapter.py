"""The interface between `patch` and the code for one family of modules."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module
from torch.nn.utils import parametrize

from fastmc import private, user_code
from fastmc.adapters.probe.inputs import ProbeInputs

Arguments = tuple[Any, ...]


class Adapter(ABC):
    """How to recognise, probe and replace the modules of one family.

    An adapter stores nothing about a particular module, because a swap only changes the module's class.
    """

    name: str  # Reports show this name and pickles store it, so it must never change.
    class_names: tuple[str, ...] = ()  # A class with one of these names is reported even if it is not recognised.
    is_probed = True  # Whether a module is compared with its replacement before the swap.

    @abstractmethod
    def recognises(self, module: Any) -> bool:
        """Whether `module` has the structure of this family. The probe decides whether it also computes the same."""

    @abstractmethod
    def obstacle(self, module: Any) -> str | None:
        """The reason why a recognised module cannot be swapped, whatever the probe would show, or None."""

    @abstractmethod
    def subclass_parts(self, original: type[Module]) -> tuple[tuple[type, ...], dict[str, Any]]:
        """The bases and attributes of the class that replaces `original`."""

    @abstractmethod
    def probe_calls(self, module: Any, probe: ProbeInputs) -> Iterator[Arguments]:
        """The argument tuples with which the probe calls `module`. Together they exercise every argument."""

    def prepare_probe(self, copy: Any) -> None:  # noqa: B027
        """Adjust the throwaway copy that the probe runs on."""

    def note(self, module: Any) -> str | None:
        """Anything that the report should say about a module that is swapped."""
        return None

    def approve(self, module: Any) -> Callable[[], None]:
        """Note that the swap stands for the code that `module` has now, and return a function that takes that back."""
        return lambda: None

    def is_approved(self, module: Any) -> bool:
        """Whether the module's code is still what was approved. If not, its copies and pickles are not swapped."""
        return True

    def is_wrapper(self, module: Any) -> bool:
        """Whether `module` is a subclass whose own `forward` stays, and reaches the fused code through `super()`."""
        return False

    def wrapped_forwards(self, module: Any) -> tuple[Callable[..., Any], Callable[..., Any]] | None:
        """The `forward` methods that a wrapper calls through `super()`, before and after the swap.

        If the wrapper does not accept the probe's arguments, the probe compares these two instead. None means that such
        a comparison would not be enough.
        """
        return None

    def kept_positions(self, module: Any, args: Arguments, options: dict[str, Any]) -> Tensor | None:
        """The positions of `module(*args, **options)` at which the swap must give the original's values.

        The result is a bool mask with the leading dimensions of the output, such as [B,T], or None for every position.
        """
        return None


class OutsideAdapter(Adapter):
    """A family from a third-party package.

    The swapped class calls `run` where `covers` accepts the arguments, and otherwise falls back on its original
    `forward`.
    """

    arity: int  # `covers` and `run` get this many arguments, with None for those that the class does not have.
    called_children: tuple[str, ...] = ()  # `run` calls these children as the original does, so they may have hooks.
    linears: tuple[str, ...] = ()  # `run` reads the weights of the layers at these paths, so each must be a `Linear`.

    @abstractmethod
    def covers(self, module: Any, args: Arguments) -> bool:
        """Whether `run` supports these arguments. It must support all those from `probe_calls`."""

    @abstractmethod
    def run(self, module: Any, args: Arguments) -> Any:
        """Compute the result of `module(*args)` with the fused ops."""

    def obstacle(self, module: Any) -> str | None:
        parameters = _parameters(type(module).forward)
        if len(parameters) > self.arity or any(p.kind != p.POSITIONAL_OR_KEYWORD for p in parameters):
            return f"its forward takes ({', '.join(map(str, parameters))}), which is not the call of {self.name}"
        return self.layer_obstacle(module)

    def layer_obstacle(self, module: Any) -> str | None:
        """The reason why `run` cannot bypass the layers inside `module`, or None.

        This is also checked on every call, since hooks, pruning and quantisation can be added after the swap.
        """
        for name, layer in self._bypassed(module):
            if name and user_code.is_hooked(layer):
                return f"{name.partition('.')[0]} has hooks, which would no longer run"
            if user_code.overrides_on_instance(layer, original_class(layer)):
                return f"a method of {name or 'it'} has been replaced on the instance"
        for path in self.linears:
            if user_code.other_code(module.get_submodule(path), Linear):
                return f"{path} is not a plain Linear"
        return None

    def _bypassed(self, module: Module) -> list[tuple[str, Module]]:
        """The module and the layers inside it whose own code `run` may replace."""
        return [
            (name, layer)
            for name, layer in module.named_modules()
            if name.partition(".")[0] not in self.called_children and "parametrizations" not in name
        ]

    def _classes(self, module: Module) -> tuple[type[Module], ...]:
        return tuple([original_class(layer) for _, layer in self._bypassed(module)])

    def is_approved(self, module: Any) -> bool:
        return _is_approved(self.name, *self._classes(module))

    def approve(self, module: Any) -> Callable[[], None]:
        key = self.name, self._classes(module)
        previous, _APPROVED[key] = _APPROVED.get(key, []), list(map(user_code.code_of, key[1]))
        return lambda: _APPROVED.update({key: previous})

    def subclass_parts(self, original: type[Module]) -> tuple[tuple[type, ...], dict[str, Any]]:
        parameters = _parameters(original.forward)
        names = [p.name for p in parameters]
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        absent = (None,) * (self.arity - len(names))

        @wraps(original.forward)
        def forward(module: Module, /, *args: Any, **options: Any) -> Any:
            # This binds the arguments by hand. A call that does not fit goes to the original, which raises the error.
            rest, given = names[len(args) :], {**defaults, **options}
            if len(args) <= len(names) and all(x in rest for x in options) and all(x in given for x in rest):
                bound = (*args, *[given[name] for name in rest], *absent)
                with _weights_read_once(module):
                    if self.is_approved(module) and self.layer_obstacle(module) is None and self.covers(module, bound):
                        return self.run(module, bound)
            return original.forward(module, *args, **options)

        def set_state(module: Module, state: Any) -> None:
            original.__setstate__(module, state)
            # In a new process, nothing has been probed. The code is taken to be what it was when the module was stored.
            if (self.name, self._classes(module)) not in _APPROVED:
                self.approve(module)

        return (original,), {"forward": forward, "__setstate__": set_state}


# For a family and the classes of a module's parts: the code that those classes had when the probe accepted them.
_APPROVED: dict[tuple[str, tuple[type[Module], ...]], list[Any]] = {}


@private.constant_while_compiling
def _is_approved(family: str, *classes: type[Module]) -> bool:
    return (
        _APPROVED.get((family, classes)) == list(map(user_code.code_of, classes)) and not user_code.intercepting_mode()
    )


def adapter_of(module: Module) -> Adapter | None:
    """The adapter that generated the class of `module`, if one did."""
    return getattr(type(module), "_fastmc_adapter", None)


def original_class(module: Module) -> type[Module]:
    """The class that `module` had before it was swapped, or its own if it was not."""
    cls = parametrize.type_before_parametrizations(module)
    original: type[Module] = vars(cls).get("_fastmc_original", cls)
    return original


def _weights_read_once(module: Module) -> AbstractContextManager[None]:
    """A context in which each parametrized weight of `module` is computed only once.

    An adapter reads a weight for its shape and then again for its values, and a parametrization may be random.
    """
    if torch.compiler.is_compiling() or not any(map(parametrize.is_parametrized, module.modules())):
        return nullcontext()
    return parametrize.cached()


def _parameters(forward: Callable[..., Any]) -> list[inspect.Parameter]:
    """The parameters of a method, without `self`."""
    return list(inspect.signature(forward).parameters.values())[1:]
