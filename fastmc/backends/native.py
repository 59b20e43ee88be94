"""Loads the CPU and CUDA native modules, and rejects a stale build.

A native module reads a call's fields by position. If it was compiled from another version of the calls than the one in
`calls.py`, it would silently read the wrong fields, so the two definitions are compared at import.
"""

import importlib
from itertools import zip_longest
from types import ModuleType
from typing import Any, Literal, get_args, get_origin, get_type_hints

from torch import Tensor

from fastmc.backends import calls

INTERFACE_VERSION = 3  # must equal kInterfaceVersion in csrc/common/binding.h


class StaleBuildError(ImportError):
    """A native module was compiled from sources that do not match the installed Python code."""


def load(name: str) -> ModuleType:
    """Import a native module. If it is missing or stale, raise an ImportError that says what to do."""
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError:
        raise ImportError(f"{name} is not built; reinstall fastmc with its compiler on PATH") from None
    if problem := _mismatch(module):
        raise StaleBuildError(f"{module.__file__} is a stale build ({problem}); reinstall fastmc")
    return module


def _mismatch(module: ModuleType) -> str | None:
    """Describe the first difference between the module's interface and Python's, or return None."""
    if (found := getattr(module, "INTERFACE_VERSION", None)) != INTERFACE_VERSION:
        return f"interface {found}, expected {INTERFACE_VERSION}"
    for call, native_fields in module.CALLS.items():
        fields = get_type_hints(getattr(calls, call)).items() if hasattr(calls, call) else ()
        for (name, hint), (native_name, native_type) in zip_longest(fields, native_fields, fillvalue=(None, None)):
            if name != native_name:
                return f"{call} has the field {name} in calls.py, where calls.h has {native_name}"
            if not _same_type(hint, native_type):
                return f"{call}.{name} is {hint} in calls.py, but {native_type} in calls.h"
    return None


def _same_type(hint: Any, native_type: str | tuple[str, ...] | None) -> bool:
    """Whether a field's annotation matches the C++ type, which is a type's name or the strings that an enum takes."""
    if get_origin(hint) is Literal:  # the enum may have more values, since several calls share it
        return set(get_args(hint)) <= set(native_type) if isinstance(native_type, tuple) else native_type == "str"
    return native_type == ("Tensor" if hint == Tensor | None else (get_origin(hint) or hint).__name__)
