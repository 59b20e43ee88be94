"""Runs a repeated call of a frozen recurrent module or cell as one native call.

A step takes a few microseconds, which is less than the Python code on its way to the kernel. So once a call has a plan,
the module notes a *shortcut*: the op's call with gaps for the input and the state, and the layouts of its results.
`csrc/cpu/runtime/shortcut.cpp` takes it for as long as the module's memo holds and the signature is the same.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from fastmc import private, user_code
from fastmc.backends import cpu
from fastmc.backends.signature import signature
from fastmc.nn import memo
from fastmc.runtime import choosing
from fastmc.runtime.planning import Op
from fastmc.weights import FrozenWeight

_CAPACITY = 64  # shortcuts for each module
_GAPS = ("input", "h0", "c0")
# Each reads a setting that may send a call another way. Their values are part of the signature.
_SETTINGS: tuple[Callable[[], Any], ...] = (
    torch.is_grad_enabled,
    partial(getattr, choosing.request, "name"),
    *private.MODE_READERS,
)
_take = cpu.module().take_shortcut if cpu.is_built() else lambda *_: None


class Shortcut(NamedTuple):
    fields: tuple[Any, ...]  # of the op's call
    positions: tuple[int, ...]  # of the gaps in those
    outputs: tuple[tuple[Any, ...], ...]  # the arguments of `allocate` for each
    allocate: Callable[..., Tensor]
    forward: Callable[..., None]  # the launcher's


class Shortcuts(NamedTuple):
    """What the memo of a recurrent module or cell holds."""

    settings: tuple[Callable[[], Any], ...]
    ordinary_weights: tuple[Tensor, ...]  # Their `data` can be replaced, so they are part of the signature too.
    by_signature: dict[bytes, Shortcut]


def take(module: Module, input: Any, state: Any) -> Sequence[Tensor] | None:
    """Return the op's outputs for `module(input, state)`, or None if there is no shortcut for that call."""
    if memo.NAME not in module.__dict__ or torch.compiler.is_compiling():
        return None
    return _take(module.__dict__[memo.NAME].contents, module, input, state)


def run(module: Module, op: Op, arguments: tuple[Any, ...]) -> Sequence[Tensor]:
    """Run `op` for `module`, and note a shortcut if there can be one. The only other tensors must be its weights."""
    outputs = op(*arguments)
    if memo.NAME in module.__dict__ and not torch.compiler.is_compiling() and (planned := op.direct_launch(arguments)):
        _note(module, op, *planned)
    return outputs


def _note(module: Module, op: Op, call: Any, launch: Any) -> None:
    if launch.backend != "cpu" or private.is_profiling() or private.may_autocast() or private.function_modes():
        return
    positions = tuple(map(call._fields.index, _GAPS))
    fields = tuple(None if position in positions else x for position, x in enumerate(call))
    weights = [x for x in op.record.tensors(fields) if x is not None]
    if any(type(x) not in (Parameter, FrozenWeight) for x in weights):
        return  # Pruning or a parametrization computes this one anew for each call.
    if (shortcuts := memo.recall(module)) is None:
        if _has_user_code(module):
            return
        memo.remember(module, shortcuts := Shortcuts(_SETTINGS, tuple(x for x in weights if type(x) is Parameter), {}))
    if len(shortcuts.by_signature) >= _CAPACITY:
        shortcuts.by_signature.clear()
    state = call.h0 if call.c0 is None else (call.h0, call.c0)
    key = signature(call.input, state, shortcuts.ordinary_weights, tuple([read() for read in _SETTINGS]))
    if key is not None:
        shortcuts.by_signature[key] = Shortcut(fields, positions, *launch.steps_of_inference())


def _has_user_code(module: Module) -> bool:
    """Whether torch's own `forward` would run any of the user's code. A patched module must then call that."""
    classes = [cls for cls in type(module).__mro__ if cls.__module__.startswith("torch.") and "forward" in vars(cls)]
    return any(user_code.replaced_code(module, cls, private.RNN_WEIGHT_METHODS) for cls in classes if cls is not Module)
