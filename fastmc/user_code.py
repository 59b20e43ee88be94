"""Finding the user's code in a module, so that no fast route skips it.

A fast route computes what some stock code would have computed, without running that code. That is right only while the
code really is stock. A user can change it at any time, with a hook, a subclass, an attribute on the instance, or by
replacing a method or a function. So every fast route asks this module first, on every call.

The functions that a `forward` runs are found from the names in its bytecode: the methods of its class, the functions of
its own Python module, and those of `torch.nn.functional`. That search is done once. A later call only checks that each
name still refers to the same object.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn import Module

from fastmc import private
from fastmc.watching import Attributes, unchanged

_STOCK_PACKAGES = {"torch", "transformers", "fastmc", *sys.stdlib_module_names}
# Hooks from these Python modules change no result, and do not mind being skipped. The second names the modules for
# `FlopCounterMode`. The third collects hidden states, which the route that skips it does by itself.
_HARMLESS_HOOKS = ("fastmc.", "torch.utils.module_tracker", "transformers.utils.output_capturing")


def replaced_code(module: Module, stock: type[Module], called: tuple[str, ...] = ()) -> str | None:
    """Name the user's code that `stock.forward(module, ...)` would run, or return None if there is none.

    `called` names the methods that the fast route calls too, which may therefore be anyone's.
    """
    reason, _, methods = _check_class(type(module), stock, called)
    return reason or _replaced_on_instance(module, methods)


def skipped_code(module: Module, stock: type[Module], called: tuple[str, ...] = ()) -> str | None:
    """Like `replaced_code`, for a route that does not call `module` at all, and so also skips its hooks."""
    if is_hooked(module):
        return "it has hooks, or a forward on the instance"
    return other_code(module, stock, called)


def other_code(module: Module, stock: type[Module], called: tuple[str, ...] = ()) -> str | None:
    """Like `replaced_code`, but a subclass's own `forward` counts too."""
    if not isinstance(module, stock):
        return f"it is a {type(module).__name__}, not a {stock.__name__}"
    reason, own_forward, methods = _check_class(type(module), stock, called)
    return own_forward or reason or _replaced_on_instance(module, methods)


def is_hooked(module: Module) -> bool:
    """Whether a call of `module` runs a user's hook, a global one included, or a `forward` set on the instance."""
    for hook in private.call_hooks(module):
        if not (getattr(hook, "__module__", None) or "").startswith(_HARMLESS_HOOKS):
            return True
    return "forward" in module.__dict__


def has_forward_hooks(module: Module) -> bool:
    """Whether `module` itself has a forward hook other than ours."""
    return any(
        getattr(hook, "__module__", None) != "fastmc.nn.multihead_attention"
        for hook in private.own_forward_hooks(module)
    )


def is_relu(activation: Any) -> bool:
    """Whether `activation` is torch's ReLU, as a function or as a module."""
    if type(activation) is torch.nn.ReLU:
        return skipped_code(activation, torch.nn.ReLU) is None
    return is_stock_function(activation, "relu")


@private.constant_while_compiling
def is_stock_function(function: Any, *names: str) -> bool:
    """Whether `function` is the stock one of one of these names, and neither a wrapper nor a replacement."""
    # Transformers decorates its own functions. Torch's decorators, such as `no_grad`, are only ever added by a user.
    while hasattr(function, "__wrapped__"):
        if isinstance(function, FunctionType) and _package(function) != "transformers":
            return False
        function = function.__wrapped__
    if isinstance(function, BuiltinFunctionType):
        return function.__name__.strip("_") in [name.strip("_") for name in names]
    return (
        isinstance(function, FunctionType) and _package(function) in _STOCK_PACKAGES and function.__qualname__ in names
    )


def replaced_function(function: Any, name: str) -> str | None:
    """Name the user's code that `function` is or calls, given that it should be the stock function `name`."""
    if not is_stock_function(function, name):
        return f"{name} has been replaced"
    return _current(None, function, ()).replaced


def code_of(cls: type[Module]) -> list[Any]:
    """Every function that the `forward` of `cls` may run. The list changes when one of them is replaced."""
    return _current(cls, cls, ()).functions


def places_of(module: Module) -> Attributes:
    """Where Python finds the class of `module`, and each function that the `forward` of one of its classes may run."""
    classes = [cls for cls in type(module).__mro__ if "forward" in vars(cls) and cls is not Module]
    places = [place for cls in classes for place in _current(type(module), cls, ()).places]
    return (module, "__class__", type(module)), *places


def overrides_on_instance(module: Module, cls: type[Module]) -> bool:
    """Whether `module` has an attribute in place of a method that the `forward` of `cls` calls."""
    return _replaced_on_instance(module, _check_class(cls, cls, ())[2]) is not None


def _replaced_on_instance(module: Module, methods: tuple[str, ...]) -> str | None:
    attributes = module.__dict__
    for name in methods:
        if name in attributes:
            return f"{name} has been replaced on the instance"
    return None


@private.constant_while_compiling
def _check_class(
    cls: type[Module], stock: type[Module], called: tuple[str, ...]
) -> tuple[str | None, str | None, tuple[str, ...]]:
    """Return what has been replaced, how `cls` overrides `forward`, and the methods that `stock.forward` calls."""
    code = _current(cls, stock, called)
    return code.replaced or intercepting_mode(), code.own_forward, code.methods


def intercepting_mode() -> str | None:
    """Name the user's active `TorchFunctionMode`, which is another way to replace torch's functions."""
    for mode in private.function_modes():
        if type(mode).__module__.partition(".")[0] not in _STOCK_PACKAGES:
            return f"{type(mode).__name__} intercepts torch's functions"
    return None


class _Code:
    """The functions that `root` runs, each with the place where Python looks it up.

    `root` is a function, or a stock class whose `forward` runs on an instance of its subclass `cls`.
    """

    def __init__(self, cls: Any, root: Any, called: tuple[str, ...]) -> None:
        self._cls, self._stock, self._called = cls, root, called
        self._places: dict[tuple[Any, str], Any] = {}
        self.replaced: str | None = None
        self.own_forward: str | None = None
        if cls is None:
            self._follow(root)
        else:
            self._add_method("forward")
            self._places[cls, "__call__"] = cls.__call__
            if not is_stock_function(cls.__call__, "Module._wrapped_call_impl", "GradientCheckpointingLayer.__call__"):
                self.own_forward = f"{cls.__name__} has its own __call__"
        self.places = tuple((*place, function) for place, function in self._places.items())
        self.functions = list(self._places.values())
        self.methods = tuple(name for owner, name in self._places if owner is root and name not in _ENTRY_POINTS)

    def _add_method(self, name: str) -> None:
        cls, stock = self._cls, self._stock
        if (stock, name) in self._places:
            return
        function = self._places[stock, name] = getattr(stock, name)
        override = self._places[cls, name] = getattr(cls, name)
        names = [f"{base.__qualname__}.{name}" for base in stock.__mro__]
        if function is not Module.forward and not is_stock_function(function, *names):
            self.replaced = self.replaced or f"{stock.__name__}.{name} has been replaced"
        if override != function and _package(override) != "fastmc":
            if name == "forward":
                self.own_forward = f"{cls.__name__} has its own forward"
            else:
                self.replaced = self.replaced or f"{cls.__name__} has its own {name}"
        self._follow(function, is_method=True)

    def _add_function(self, home: Any, name: str) -> None:
        function = getattr(home, name, None)
        if (home, name) in self._places or not callable(function) or isinstance(function, type):
            return
        self._places[home, name] = function
        if not is_stock_function(function, name):
            self.replaced = self.replaced or f"{home.__name__}.{name} has been replaced"
        if getattr(function, "__module__", None) in (home.__name__, F.__name__):
            self._follow(function)

    def _follow(self, function: Any, is_method: bool = False) -> None:
        """Add the functions that `function` names. An attribute with the name of one counts too, which is harmless."""
        function = inspect.unwrap(getattr(function, "__func__", function))
        if not isinstance(function, FunctionType):
            return
        home = sys.modules.get(function.__globals__.get("__name__", ""))
        for name in names_in(function.__code__):
            is_own_method = is_method and not hasattr(Module, name) and callable(getattr(self._stock, name, None))
            if is_own_method and name not in self._called:
                self._add_method(name)
            if _package(function) != "fastmc":  # Our own internals are not there to be replaced.
                self._add_function(home, name)
            self._add_function(F, name)


_ENTRY_POINTS = ("forward", "__call__")


def names_in(code: CodeType) -> Iterator[str]:
    """The globals and attributes that a function's code mentions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


def _package(function: Callable[..., Any]) -> str | None:
    """The package that defines `function`. Its `__module__` would not do, because `functools.wraps` copies that."""
    return str(function.__globals__.get("__name__")).partition(".")[0] if isinstance(function, FunctionType) else None


@functools.lru_cache(maxsize=512)
def _slot(cls: Any, root: Any, called: tuple[str, ...]) -> list[_Code]:
    return [_Code(cls, root, called)]


def _current(cls: Any, root: Any, called: tuple[str, ...]) -> _Code:
    slot = _slot(cls, root, called)
    if not unchanged(slot[0].places, ()):
        slot[0] = _Code(cls, root, called)
    return slot[0]
