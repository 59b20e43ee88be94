"""Changing the class of an existing module, and temporarily intercepting its calls."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, wraps
from types import CellType, MethodType
from typing import Any

from torch.nn import Module
from torch.nn.utils.parametrize import is_parametrized

from fastmc.nn.multihead_attention import update_shortcut_hook

Setter = Callable[[Any], None]


def with_parametrizations(module: Module, cls: type[Module]) -> type[Module]:
    """The class to assign to `module` so that it becomes a `cls` and retains its parametrizations.

    Torch stores parametrizations as properties of a generated subclass, so that subclass is rebuilt on top of `cls`.
    """
    if not is_parametrized(module):
        return cls
    return type(type(module).__name__, (cls,), dict(vars(type(module))))


def set_class(module: Module, cls: type[Module]) -> None:
    """Change the class of `module`, and update any stored reference to the old class's `forward`."""
    for set_forward in stored_forward_setters(module):
        set_forward(MethodType(cls.forward, module))
    module.__class__ = cls
    update_shortcut_hook(module)


def stored_forward_setters(module: Module) -> list[Setter]:
    """Find the stored references to the module's bound `forward`, and return a setter for each.

    Weight dropout often replaces `module.forward` with a function that calls the old bound method, which it holds in a
    closure or an attribute. That method would still run the old class's code after a swap, unless it is replaced too.
    """
    attributes = vars(module)
    if "forward" not in attributes:
        return []

    def is_class_forward(x: Any) -> bool:
        return inspect.ismethod(x) and x.__self__ is module and x.__func__ is type(module).forward

    setters: list[Setter] = [
        partial(attributes.__setitem__, name) for name, x in attributes.items() if is_class_forward(x)
    ]
    return setters + [
        partial(setattr, cell, "cell_contents") for cell, x in _closure(attributes["forward"]) if is_class_forward(x)
    ]


def _closure(function: Any) -> Iterator[tuple[CellType, Any]]:
    """The cells of `function` with their contents, and those of the functions that it wraps."""
    functions = [function]
    for each in functions:
        for cell in getattr(each, "__closure__", None) or ():
            with suppress(ValueError):  # An empty cell raises this.
                contents = cell.cell_contents
                yield cell, contents
                if inspect.isfunction(contents) and contents not in functions:
                    functions.append(contents)


@contextmanager
def intercepted(module: Module, around: Callable[[Callable[..., Any], Any, Any], Any]) -> Iterator[None]:
    """Route the calls of `module` through `around(forward, args, options)` inside a `with` block.

    A forward hook would not do. It would miss callers that write `module.forward(x)`, and it would turn off the
    inference fast path of torch's encoder.
    """
    attributes, setters = vars(module), stored_forward_setters(module)
    original = MethodType(type(module).forward, module) if setters else module.forward
    had_forward = "forward" in attributes
    setters = setters or [partial(attributes.__setitem__, "forward")]

    @wraps(original)
    def forward(*args: Any, **options: Any) -> Any:
        return around(original, args, options)

    try:
        for set_forward in setters:
            set_forward(forward)
        yield
    finally:
        for set_forward in setters:
            set_forward(original)
        if not had_forward:
            del attributes["forward"]
