"""Changing the class of a module that is in use, and listening to its calls."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, wraps
from types import CellType, MethodType
from typing import Any

from torch.nn import Module
from torch.nn.utils.parametrize import is_parametrized

Setter = Callable[[Any], None]


def with_parametrizations(module: Module, cls: type[Module]) -> type[Module]:
    """The class that makes `module` a `cls`. Torch keeps a module's parametrizations in a subclass of its class."""
    if not is_parametrized(module):
        return cls
    return type(type(module).__name__, (cls,), dict(vars(type(module))))


def set_class(module: Module, cls: type[Module]) -> None:
    for hold in forward_holders(module):
        hold(MethodType(cls.forward, module))
    module.__class__ = cls


def forward_holders(module: Module) -> list[Setter]:
    """A setter for each place where a `forward` on the instance keeps the class's own, in order to call it.

    Weight dropout is often written so, with a closure. The method kept there would not follow a change of class.
    """
    attributes = vars(module)
    if "forward" not in attributes:
        return []

    def is_own(x: Any) -> bool:
        return inspect.ismethod(x) and x.__self__ is module and x.__func__ is type(module).forward

    setters: list[Setter] = [partial(attributes.__setitem__, name) for name, x in attributes.items() if is_own(x)]
    return setters + [
        partial(setattr, cell, "cell_contents") for cell, x in _closure(attributes["forward"]) if is_own(x)
    ]


def _closure(function: Any) -> Iterator[tuple[CellType, Any]]:
    """The cells of `function` with their contents, and those of the functions that it wraps."""
    functions = [function]
    for each in functions:
        for cell in getattr(each, "__closure__", None) or ():
            with suppress(ValueError):  # the cell is empty
                contents = cell.cell_contents
                yield cell, contents
                if inspect.isfunction(contents) and contents not in functions:
                    functions.append(contents)


@contextmanager
def intercepted(module: Module, around: Callable[[Callable[..., Any], Any, Any], Any]) -> Iterator[None]:
    """Send the calls of `module` to `around(forward, args, options)`.

    A hook would miss callers that write `module.forward(x)`, and would take torch's encoder off its inference path.
    """
    attributes, holders = vars(module), forward_holders(module)
    own = MethodType(type(module).forward, module) if holders else module.forward
    had_forward = "forward" in attributes
    holders = holders or [partial(attributes.__setitem__, "forward")]

    @wraps(own)
    def forward(*args: Any, **options: Any) -> Any:
        return around(own, args, options)

    try:
        for hold in holders:
            hold(forward)
        yield
    finally:
        for hold in holders:
            hold(own)
        if not had_forward:
            del attributes["forward"]
