"""Notices quickly that some attributes or dicts have changed, so that what was worked out from them can be cached."""

import importlib
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

Attributes = tuple[tuple[Any, str, Any], ...]  # each an owner, a name and the value that it had
Tables = tuple[tuple[dict[Any, Any], tuple[Any, ...]], ...]  # each a dict, and its keys and values in turn


def tables_of(dicts: Iterable[dict[Any, Any]]) -> Tables:
    return tuple((x, tuple(chain.from_iterable(dict.items(x)))) for x in dicts)


def _unchanged(attributes: Attributes, tables: Tables) -> bool:
    """Whether each attribute has an equal value, and each dict the very same items."""
    return not tables and all(getattr(owner, name, None) == value for owner, name, value in attributes)


# The native form is several times faster. Without it there are no frozen models, which alone watch dicts.
try:
    unchanged: Callable[[Attributes, Tables], bool] = importlib.import_module("_fastmc_cpu").unchanged
except (ImportError, AttributeError):  # `backends.cpu` reports a missing or stale build.
    unchanged = _unchanged
