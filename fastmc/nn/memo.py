"""Lets a frozen module skip the checks of each call, for as long as nothing about it changes."""

from typing import Any, NamedTuple

import torch
from torch.nn import Module

from fastmc import private, user_code
from fastmc.watching import Attributes, Tables, tables_of, unchanged

NAME = "_fastmc_memo"


class Contents(NamedTuple):
    owner: Module | None = None  # A shallow copy of the module shares its memo, but must not use it.
    attributes: Attributes = ()
    tables: Tables = ()
    value: Any = None


class Memo:
    """What a module's checks found, with a snapshot of all that they read: its code, attributes, weights and hooks.

    Only a frozen module has one, since a snapshot would keep replaced weights alive in a model that is being trained.
    """

    def __init__(self) -> None:
        self.contents = Contents()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty. Saved models refer to this class by name."""
        return Memo, ()


def give_memo(module: Module) -> None:
    vars(module)[NAME] = Memo()


def has_memo(module: Module) -> bool:
    return NAME in module.__dict__


def recall(module: Module) -> Any:
    """Return what was given to `remember`, or None if anything has changed since."""
    if NAME not in module.__dict__ or torch.compiler.is_compiling():
        return None
    owner, attributes, tables, value = module.__dict__[NAME].contents
    return value if owner is module and unchanged(attributes, tables) and not private.function_modes() else None


def remember(module: Module, value: Any) -> None:
    """Keep `value` for `recall`, if the module has a memo. The caller has found no user's code in the module."""
    if NAME in module.__dict__ and not torch.compiler.is_compiling() and not private.function_modes():
        modules = private.all_modules(module)
        places = {(id(x[0]), x[1]): x for part in modules for x in user_code.places_of(part)}
        tables = tables_of(private.tables_of_modules(modules))
        module.__dict__[NAME].contents = Contents(module, tuple(places.values()), tables, value)
