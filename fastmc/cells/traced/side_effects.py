"""Finds out whether a step has changed the cell's own Python state, as a counter or a list of activations does."""

import functools
from collections import deque
from contextlib import suppress
from operator import is_
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor
from torch.nn import Module

from fastmc import private, user_code

_SIMPLE = frozenset([int, float, bool, str, type(None), type, ModuleType])
_LONG = 256  # A longer container is data, and only its length is watched.
_MISSING = object()


class Snapshot:
    """The containers that a cell can reach: its modules' attributes, and the variables that its functions name."""

    def __init__(self, cell: Any) -> None:
        self._seen: set[int] = set()
        self._tables: list[tuple[dict[Any, Any], dict[Any, Any], bool]] = []  # with whether all its keys were copied
        self._lists: list[tuple[Any, list[Any] | None, int]] = []
        self._variables: list[tuple[CellType, Any]] = []
        self._visit(cell, 0)

    def _visit(self, x: Any, depth: int) -> None:
        """`depth` counts the objects on the way here that are not modules or functions."""
        if type(x) in _SIMPLE or isinstance(x, Tensor) or id(x) in self._seen or depth > 2:
            return
        self._seen.add(id(x))
        inner: Any = ()
        if isinstance(x, Module):
            self._tables.append((vars(x), vars(x).copy(), True))
            buffers, inner = private.module_contents(x)
            self._tables.append((buffers, buffers.copy(), True))
            inner, depth = [*inner, getattr(type(x), "forward", None)], 0
        elif isinstance(x, MethodType):
            inner = x.__self__, x.__func__
        elif isinstance(x, functools.partial):
            inner = x.func, *x.args, *x.keywords.values()
        elif isinstance(x, FunctionType):
            inner = self._watch_function(x)
        elif isinstance(x, dict):
            self._tables.append((x, dict(x), True) if len(x) <= _LONG else (x, {}, False))
            inner, depth = x.values() if len(x) <= _LONG else (), depth + 1
        elif isinstance(x, (list, deque, tuple)):
            self._lists.append((x, list(x) if len(x) <= _LONG else None, len(x)))
            inner, depth = x if len(x) <= _LONG else (), depth + 1
        elif hasattr(x, "__dict__") and not isinstance(x, type):
            self._tables.append((vars(x), dict(vars(x)), True))
            inner, depth = vars(x).values(), depth + 1
        for value in inner:
            if type(value) not in _SIMPLE:
                self._visit(value, depth)

    def _watch_function(self, function: FunctionType) -> list[Any]:
        if function.__globals__.get("__name__", "").partition(".")[0] in ("torch", "fastmc"):
            return []
        named = {name: function.__globals__[name] for name in _names(function.__code__) if name in function.__globals__}
        self._tables.append((function.__globals__, named, False))
        values = list(named.values())
        for variable in function.__closure__ or ():
            with suppress(ValueError):  # An empty variable raises this.
                values.append(variable.cell_contents)
                self._variables.append((variable, values[-1]))
        return values

    def undo_changes(self, is_harmless: Any) -> str | None:
        """Put everything back, and name one thing that had changed. `is_harmless(old, new)` excuses a new value."""
        changed = None
        for table, copy, is_whole in self._tables:
            if len(table) == len(copy) and all(map(is_, table.values(), copy.values())):
                continue
            for name in {**table, **copy} if is_whole else copy:
                old, new = copy.get(name, _MISSING), table.get(name, _MISSING)
                if old is not new and name not in private.RNN_WEIGHT_LISTS and not is_harmless(old, new):
                    changed = repr(name)
                    table.pop(name) if old is _MISSING else table.update({name: old})
        for items, contents, length in self._lists:
            if len(items) != length or not all(map(is_, items, contents or ())):
                changed, contents = "a list", list(items)[:length] if contents is None else contents
                items.clear()
                items.extend(contents)
        for variable, old in self._variables:
            if variable.cell_contents is not old:
                changed, variable.cell_contents = "a variable", old
        return changed


@functools.lru_cache(maxsize=1024)
def _names(code: Any) -> frozenset[str]:
    return frozenset(user_code.names_in(code))
