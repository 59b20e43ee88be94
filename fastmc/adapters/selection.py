"""Matching the `include` and `exclude` patterns of `patch` and `freeze` against the names of a model's modules."""

import warnings
from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch.nn import Module

Patterns = str | Iterable[str]


def matched(model: Module, argument: str, patterns: Patterns, function: str = "patch") -> set[int]:
    """The ids of the modules that match a pattern under any of their names, and of all the modules inside those.

    `argument` is "include" or "exclude". It and `function` are for the messages.
    """
    listed = list(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]
    named, ids = list(model.named_modules(remove_duplicate=False)), set[int]()
    for pattern in listed:
        if not isinstance(pattern, str):
            raise TypeError(
                f"{function}: {argument} holds a {type(pattern).__name__}, "
                "but takes patterns for the names in model.named_modules(), such as 'encoder.*'"
            )
        found = [module for name, module in named if name == pattern or fnmatchcase(name, pattern)]
        if not found:
            warnings.warn(
                f"{function}: {argument} has {pattern!r}, which matches no name in model.named_modules()", stacklevel=3
            )
        ids.update(id(inner) for module in found for inner in module.modules())
    return ids
