"""The probe, which compares a module's own code with its replacement before a swap, in case the code was edited.

It runs on a copy with random parameters, because a new model's parameters are often zero or tiny and would hide an
edit. The replacement runs on the reference backend, so the probe judges the formula and not the kernels' rounding. A
large module is probed on a narrower copy.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import product
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.utils import parametrize

from fastmc.adapters.adapter import Adapter, Arguments
from fastmc.adapters.probe.copying import Snapshot, random_copy
from fastmc.adapters.probe.inputs import ProbeInputs
from fastmc.adapters.probe.sizes import small_sizes
from fastmc.adapters.trial.state import preserved_random_state
from fastmc.private import TreeSpec, tree_flatten, tree_leaves, tree_map_only
from fastmc.runtime.choosing import use_backend
from fastmc.runtime.comparing import worst_error


class _InputSize(NamedTuple):
    steps: int
    scale: float


_CPU = torch.device("cpu")
# The second size reveals clipping, and edits that start late in a sequence.
_SIZES = (_InputSize(steps=5, scale=1.0), _InputSize(steps=34, scale=6.0))
_TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-4}


class _Outcome(NamedTuple):
    structure: TreeSpec
    outputs: list[Any]
    gradients: list[Tensor | None]
    changed: set[str]  # The names of the attributes that the call wrote.


class _Version(NamedTuple):
    """The module before or after the swap: the class to give the copy, and the `forward` to call on it."""

    cls: type[Module]
    forward: Callable[..., Any]


class _InputsRejected(Exception):
    """The module's own code does not run on the probe's inputs."""


def mismatch(module: Module, adapter: Adapter, replacement: type[Module]) -> str | None:
    """How `replacement` differs from the class of `module`, or None if the probe finds no difference."""
    module_device = next((x.device for x in module.parameters() if not x.is_meta), _CPU)
    classes, wrapped = (type(module), replacement), adapter.wrapped_forwards(module)
    forwards = [(type(module).forward, replacement.forward), *([wrapped] if wrapped else [])]
    small, failure = small_sizes(module), ""
    with isolated(module_device):
        # The first combination that runs decides. A class that hard-codes its sizes needs the real ones, and a
        # wrapper with its own arguments needs the `forward` that it wraps.
        for sizes, pair in product([small, {}] if small else [{}], forwards):
            try:
                return _compare(module, adapter, list(map(_Version, classes, pair)), sizes, module_device)
            except _InputsRejected as error:
                failure = str(error)
    return f"it does not take the probe's inputs ({failure})"


def _compare(
    module: Module, adapter: Adapter, versions: list[_Version], sizes: dict[int, int], module_device: torch.device
) -> str | None:
    """Compare the two versions on all the adapter's probe calls, in eval and in training mode."""
    # Third-party code often hard-codes float32 or a GPU, so each call uses the first of these settings that works.
    settings = list(dict.fromkeys([(_CPU, torch.float64), (_CPU, torch.float32), (module_device, torch.float32)]))

    def new_copy(device: torch.device, dtype: torch.dtype) -> Module:
        with preserved_random_state([device]):
            torch.default_generator.manual_seed(1)
            copy = random_copy(module, device, dtype, sizes)
            adapter.prepare_probe(copy)
        return copy

    # A wrapper or a parametrization may change the copy's state when it runs. Each run then gets a new, equal copy.
    has_state = adapter.is_wrapper(module) or any(map(parametrize.is_parametrized, module.modules()))
    copy_for = new_copy if has_state else cache(new_copy)
    model = copy_for(*settings[0])
    for training, size in product((False, True), _SIZES):
        calls = [list(adapter.probe_calls(model, ProbeInputs(*setting, *size))) for setting in settings]
        compared, failure = False, ""
        for variants in zip(*calls, strict=True):
            for (device, dtype), args in zip(settings, variants, strict=True):
                try:
                    old = _outcome(copy_for(device, dtype), versions[0], training, args, device)
                except Exception as error:
                    failure = describe(error)
                    continue
                new = _outcome(copy_for(device, dtype), versions[1], training, args, device)
                if difference := _difference(old, new, _TOLERANCES[dtype]):
                    return f"{difference} in {'training' if training else 'eval'} mode"
                compared = True
                break
        if not compared and size == _SIZES[0]:
            raise _InputsRejected(failure)
    return None


def describe(error: Exception) -> str:
    """The type of `error` and the first line of its message, for a report."""
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


@contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """A context in which the caller's modes do not affect the probe, and the probe does not affect the random state."""
    with (
        preserved_random_state([device]),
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
        yield


def _is_float(x: Any) -> TypeGuard[Tensor]:
    return isinstance(x, Tensor) and x.is_floating_point()


def _outcome(copy: Module, version: _Version, training: bool, args: Arguments, device: torch.device) -> _Outcome:
    """Run one version on `copy`, forward and backward, with random gradients for the outputs."""
    copy.__class__ = version.cls
    for layer in copy.modules():
        layer.training = training
    leaves = {id(x): x.detach().requires_grad_() for x in tree_leaves(args) if _is_float(x) and x.requires_grad}
    args = tree_map_only(Tensor, lambda x: leaves.get(id(x), x), args)
    before, parameters = Snapshot(copy), [x for x in copy.parameters() if x.requires_grad]
    # Both versions start from one random state, so they draw the same dropout and output gradients.
    # Parametrized weights are cached, because torch reads one several times in a call and it may be random.
    with preserved_random_state([device]), parametrize.cached():
        outputs, structure = tree_flatten(version.forward(copy, *args))
        loss = torch.stack([(y * torch.randn(y.shape).to(y)).sum() for y in outputs if _is_float(y)]).sum()
    gradients = torch.autograd.grad(loss, [*leaves.values(), *parameters], allow_unused=True)
    return _Outcome(structure, outputs, list(gradients), before.changed())


def _difference(old: _Outcome, new: _Outcome, tolerance: float) -> str | None:
    if lost := old.changed - new.changed:
        return f"it sets {', '.join(sorted(lost))}, which the fused version would not,"
    if old.structure != new.structure:
        return "it returns something else"
    for what, old_values, new_values in (
        ("outputs", old.outputs, new.outputs),
        ("gradients", old.gradients, new.gradients),
    ):
        pairs: list[Any] = [(x, y) for x, y in zip(old_values, new_values, strict=True) if x is not y]
        if not all(isinstance(x, Tensor) and isinstance(y, Tensor) for x, y in pairs):
            return f"its {what} differ"
        if any(x.shape != y.shape for x, y in pairs):
            return f"its {what} differ in shape"
        error = worst_error([x for x, _ in pairs], [y for _, y in pairs], pooled=True)
        if error.relative > tolerance:
            return f"its {what} differ by {error.absolute:.2g}"
    return None
