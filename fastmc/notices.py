"""Warnings that a model gives only once for each cause, however many of its layers meet that cause."""

import warnings
from weakref import WeakKeyDictionary

from torch.nn import Module

# The warnings that have been given. The modules of one model share a set.
_GIVEN: WeakKeyDictionary[Module, set[str]] = WeakKeyDictionary()


def treat_as_one_model(model: Module) -> None:
    """Make all the modules in `model` share their warnings, unless it is already part of such a model."""
    if model not in _GIVEN:
        shared = set[str]()
        _GIVEN.update((module, shared) for module in model.modules())


def is_first(module: Module, event: str) -> bool:
    """Whether this is the first time that any module of the model has asked about `event`."""
    given = _GIVEN.setdefault(module, set())
    is_new = event not in given
    given.add(event)
    return is_new


def warn_once(module: Module, message: str) -> None:
    if is_first(module, message):
        warnings.warn(f"fastmc: {message}", stacklevel=2)
