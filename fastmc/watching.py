"""Notices quickly that attributes, dicts or lists have changed, so that what follows from them can be cached."""

import importlib
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

Attributes = tuple[tuple[Any, str, Any], ...]  # each an owner, a name and the value that it had
Table = dict[Any, Any] | list[Any]
Tables = tuple[
    tuple[Table, tuple[Any, ...]], ...
]  # each a list and its items, or a dict and its keys and values in turn


def tables_of(tables: Iterable[Table]) -> Tables:
    return tuple((x, tuple(x if isinstance(x, list) else chain.from_iterable(dict.items(x)))) for x in tables)


def _unchanged(attributes: Attributes, tables: Tables) -> bool:
    """Whether each attribute has an equal value, and each table the very same items."""
    return not tables and all(getattr(owner, name, None) == value for owner, name, value in attributes)


# The native form is several times faster. Without it there are no frozen models, which alone watch tables.
try:
    unchanged: Callable[[Attributes, Tables], bool] = importlib.import_module("_fastmc_cpu").unchanged
except (ImportError, AttributeError):  # `backends.cpu` reports a missing or stale build.
    unchanged = _unchanged
