"""The comparison of a module's own code with its replacement.

It runs on a copy with random parameters, because a fresh model's are often zeros or tiny and would
hide an edit. The replacement runs on the reference, so only the arithmetic is judged.
"""

import random
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from itertools import product
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from fastmc.adapters.adapter import Adapter, Arguments
from fastmc.adapters.samples import Samples
from fastmc.adapters.stand_in import Snapshot, stand_in
from fastmc.backends import use_backend
from fastmc.private import TreeSpec, tree_flatten, tree_leaves, tree_map_only

_CPU = torch.device("cpu")
# Steps and scale. The second shows clipping, and edits that start late in a sequence.
_SIZES = ((5, 1.0), (34, 6.0))
_TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-4}


class _Outcome(NamedTuple):
    structure: TreeSpec
    outputs: list[Any]
    gradients: list[Tensor | None]
    changed: set[str]  # the attributes that the call wrote


def mismatch(module: Module, adapter: Adapter, replacement: type[Module]) -> str | None:
    """How `replacement` differs from the class of `module`, or None if no difference shows."""
    # Outside code often hard-codes float32 or a GPU. Each call runs in the first setting that it takes.
    home = next((x.device for x in module.parameters() if not x.is_meta), _CPU)
    settings = list(dict.fromkeys([(_CPU, torch.float64), (_CPU, torch.float32), (home, torch.float32)]))

    @cache
    def copy_for(device: torch.device, dtype: torch.dtype) -> Module:
        copy = stand_in(module, device, dtype)
        adapter.prepare_probe(copy)
        return copy

    with _isolated(home):
        for training, size in product((False, True), _SIZES):
            calls = [list(adapter.probe_calls(module, Samples(*setting, *size))) for setting in settings]
            compared, failure = False, ""
            for versions in zip(*calls, strict=True):
                for (device, dtype), args in zip(settings, versions, strict=True):
                    copy = copy_for(device, dtype)
                    for layer in copy.modules():
                        layer.training = training
                    try:
                        old = _outcome(copy, type(module), args, device)
                    except Exception as error:
                        failure = describe(error)
                        continue
                    if difference := _difference(old, _outcome(copy, replacement, args, device), _TOLERANCES[dtype]):
                        return f"{difference} in {'training' if training else 'eval'} mode"
                    compared = True
                    break
            if not compared and size == _SIZES[0]:
                return f"it does not take the probe's inputs ({failure})"
    return None


def describe(error: Exception) -> str:
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


@contextmanager
def _isolated(device: torch.device) -> Iterator[None]:
    """Shield the probe from the caller's modes, and the caller's random state from the probe."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with (
        _forked_rng(device),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast(device.type, enabled=False),
        _CPU,
        use_backend("reference"),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def _forked_rng(device: torch.device) -> AbstractContextManager[None]:
    forked: AbstractContextManager[None]
    forked = torch.random.fork_rng([]) if device == _CPU else torch.random.fork_rng([device], device_type=device.type)
    return forked


def _is_float(x: Any) -> TypeGuard[Tensor]:
    return isinstance(x, Tensor) and x.is_floating_point()


def _outcome(copy: Module, cls: type[Module], args: Arguments, device: torch.device) -> _Outcome:
    copy.__class__ = cls
    leaves = {id(x): x.detach().requires_grad_() for x in tree_leaves(args) if _is_float(x) and x.requires_grad}
    args = tree_map_only(Tensor, lambda x: leaves.get(id(x), x), args)
    before = Snapshot(copy)
    # Both versions start from one random state, so they draw the same dropout and output gradients.
    with _forked_rng(device):
        outputs, structure = tree_flatten(copy.forward(*args))
        loss = torch.stack([(y * torch.randn(y.shape).to(y)).sum() for y in outputs if _is_float(y)]).sum()
    gradients = torch.autograd.grad(loss, [*leaves.values(), *copy.parameters()], allow_unused=True)
    return _Outcome(structure, outputs, list(gradients), before.changed())


def _difference(old: _Outcome, new: _Outcome, tolerance: float) -> str | None:
    if lost := old.changed - new.changed:
        return f"it sets {', '.join(sorted(lost))}, which the fused version would not,"
    if old.structure != new.structure:
        return "it returns something else"
    for what, theirs, ours in (("outputs", old.outputs, new.outputs), ("gradients", old.gradients, new.gradients)):
        # A gradient that cancels exactly comes out as rounding noise, in proportion to the other gradients.
        floor = 0.01 * max((_largest(x) for x in ours if _is_float(x)), default=0.0)
        for x, y in zip(theirs, ours, strict=True):
            if not isinstance(x, Tensor) or not isinstance(y, Tensor):
                if x is not y:
                    return f"its {what} differ"
            elif x.shape != y.shape:
                return f"its {what} differ in shape"
            elif not (error := _largest(x - y)) <= tolerance * max(_largest(y), floor):
                return f"its {what} differ by {error:.2g}"
    return None


def _largest(x: Tensor) -> float:
    return float(x.detach().abs().max()) if x.numel() else 0.0
