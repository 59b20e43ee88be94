"""What `patch` needs to know about a family of modules."""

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

from fastmc import private
from fastmc.adapters.samples import Samples

Arguments = tuple[Any, ...]


class Adapter(ABC):
    """One family. An adapter holds no state: a swap only changes a module's class."""

    name: str  # shown in reports and stored in pickles, so it never changes
    class_names: tuple[str, ...] = ()  # such classes are reported even if they are not recognised
    is_probed = True  # whether a module is compared with its replacement before the swap

    @abstractmethod
    def recognises(self, module: Any) -> bool:
        """Whether `module` is built like this family. The probe decides whether it computes the same."""

    @abstractmethod
    def obstacle(self, module: Any) -> str | None:
        """Why a recognised module cannot be swapped, whatever a probe would show."""

    @abstractmethod
    def subclass_parts(self, original: type[Module]) -> tuple[tuple[type, ...], dict[str, Any]]:
        """The bases and attributes of the class that replaces `original`."""

    @abstractmethod
    def probe_calls(self, module: Any, samples: Samples) -> Iterator[Arguments]:
        """Calls that between them exercise every argument."""

    def prepare_probe(self, copy: Any) -> None:  # noqa: B027
        """Adjust the throwaway copy that the probe runs on."""

    def is_wrapper(self, module: Any) -> bool:
        """Whether the `forward` of `module` stays, and reaches the replacement through `super()`."""
        return False

    def wrapped_forwards(self, module: Any) -> tuple[Callable[..., Any], Callable[..., Any]] | None:
        """What a wrapper calls before and after the swap, if it is enough for the probe to compare those."""
        return None

    def kept_positions(self, module: Any, args: Arguments, options: dict[str, Any]) -> Tensor | None:
        """Where the swap promises the original's values in `module(*args, **options)`, or None for everywhere.

        It is a bool mask with the leading dimensions of the output, such as [B,T].
        """
        return None


class OutsideAdapter(Adapter):
    """A family from another package. A call that it does not cover runs the class's own `forward`."""

    arity: int  # how many arguments `covers` and `run` get; missing ones are None
    called_children: tuple[str, ...] = ()  # `run` calls these just as the original does, so they may have hooks
    linears: tuple[str, ...] = ()  # paths of the layers that `run` takes for plain `Linear`s

    @abstractmethod
    def covers(self, module: Any, args: Arguments) -> bool:
        """Whether `run` can serve this call. It can serve every probe call."""

    @abstractmethod
    def run(self, module: Any, args: Arguments) -> Any:
        """What `module(*args)` returns, from the fused ops."""

    def obstacle(self, module: Any) -> str | None:
        parameters = _parameters(type(module).forward)
        if len(parameters) > self.arity or any(p.kind != p.POSITIONAL_OR_KEYWORD for p in parameters):
            return f"its forward takes ({', '.join(map(str, parameters))}), which is not the call of {self.name}"
        return self.layer_obstacle(module)

    def layer_obstacle(self, module: Any) -> str | None:
        """Checked at every call too, since hooks, pruning and quantisation can come after the swap."""
        for name, child in module.named_children():
            if name not in self.called_children and any(is_hooked(layer) for layer in child.modules()):
                return f"{name} has hooks, which would no longer run"
        for path in self.linears:
            if type(module.get_submodule(path)).forward is not Linear.forward:
                return f"{path} is not a plain Linear"
        return None

    def subclass_parts(self, original: type[Module]) -> tuple[tuple[type, ...], dict[str, Any]]:
        own_forward = original.forward
        parameters = _parameters(own_forward)
        names = [p.name for p in parameters]
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        absent = (None,) * (self.arity - len(names))

        @wraps(own_forward)
        def forward(module: Module, /, *args: Any, **options: Any) -> Any:
            rest, given = names[len(args) :], {**defaults, **options}
            if len(args) <= len(names) and all(x in rest for x in options) and all(x in given for x in rest):
                bound = (*args, *[given[name] for name in rest], *absent)
                with _weights_read_once(module):
                    if self.covers(module, bound) and self.layer_obstacle(module) is None:
                        return self.run(module, bound)
            return own_forward(module, *args, **options)

        return (original,), {"forward": forward}


def adapter_of(module: Module) -> Adapter | None:
    """The adapter that generated the class of `module`, if one did."""
    return getattr(type(module), "_fastmc_adapter", None)


def original_class(module: Module) -> type[Module]:
    """The class that `module` had before it was swapped, or its own if it was not."""
    cls = parametrize.type_before_parametrizations(module)
    original: type[Module] = vars(cls).get("_fastmc_original", cls)
    return original


def _weights_read_once(module: Module) -> AbstractContextManager[None]:
    """An adapter looks at a weight's shape before it uses the weight, and a parametrized one may be random."""
    if torch.compiler.is_compiling() or not any(map(parametrize.is_parametrized, module.modules())):
        return nullcontext()
    return parametrize.cached()


def _parameters(forward: Callable[..., Any]) -> list[inspect.Parameter]:
    return list(inspect.signature(forward).parameters.values())[1:]


def is_hooked(layer: Module) -> bool:
    """Whether a call of `layer` runs a user's code: a hook, or a `forward` that was set on the instance."""
    return private.has_call_hooks(layer) or "forward" in layer.__dict__
