"""The comparison of a module's own code with its replacement.

It runs on a copy with random parameters, because a fresh model's are often zeros or tiny and would
hide an edit. The replacement runs on the reference, so only the arithmetic is judged.
The copy of a large module is narrower.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from itertools import product
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.utils import parametrize

from fastmc.adapters.adapter import Adapter, Arguments
from fastmc.adapters.miniature import small_sizes
from fastmc.adapters.noise import SteadyNoise
from fastmc.adapters.samples import Samples
from fastmc.adapters.stand_in import Snapshot, stand_in
from fastmc.adapters.state import kept_random_state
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


class _Version(NamedTuple):
    cls: type[Module]
    forward: Callable[..., Any]


class _NotTaken(Exception):
    """The module's own code does not run on the probe's inputs."""


def mismatch(module: Module, adapter: Adapter, replacement: type[Module]) -> str | None:
    """How `replacement` differs from the class of `module`, or None if no difference shows."""
    home = next((x.device for x in module.parameters() if not x.is_meta), _CPU)
    classes, wrapped = (type(module), replacement), adapter.wrapped_forwards(module)
    forwards = [(type(module).forward, replacement.forward), *([wrapped] if wrapped else [])]
    small, failure = small_sizes(module), ""
    with isolated(home):
        # The first that runs decides. A class may hard-code its sizes, and a wrapper may have a call of its own.
        for sizes, pair in product([small, {}] if small else [{}], forwards):
            # A wrapper may apply dropout to the output, which has other strides after the swap.
            with SteadyNoise() if adapter.is_wrapper(module) else nullcontext():
                try:
                    return _compare(module, adapter, list(map(_Version, classes, pair)), sizes, home)
                except _NotTaken as error:
                    failure = str(error)
    return f"it does not take the probe's inputs ({failure})"


def _compare(
    module: Module, adapter: Adapter, versions: list[_Version], sizes: dict[int, int], home: torch.device
) -> str | None:
    # Outside code often hard-codes float32 or a GPU. Each call runs in the first setting that it takes.
    settings = list(dict.fromkeys([(_CPU, torch.float64), (_CPU, torch.float32), (home, torch.float32)]))

    def new_copy(device: torch.device, dtype: torch.dtype) -> Module:
        with kept_random_state([device]):
            torch.default_generator.manual_seed(1)
            copy = stand_in(module, device, dtype, sizes)
            adapter.prepare_probe(copy)
        return copy

    # A wrapper or a parametrization may move its state in both versions, so each call then gets an equal new copy.
    has_state = adapter.is_wrapper(module) or any(map(parametrize.is_parametrized, module.modules()))
    copy_for = new_copy if has_state else cache(new_copy)
    model = copy_for(*settings[0])
    for training, size in product((False, True), _SIZES):
        calls = [list(adapter.probe_calls(model, Samples(*setting, *size))) for setting in settings]
        compared, failure = False, ""
        for forms in zip(*calls, strict=True):
            for (device, dtype), args in zip(settings, forms, strict=True):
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
            raise _NotTaken(failure)
    return None


def describe(error: Exception) -> str:
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


@contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Shield the probe from the caller's modes, and the caller's random state from the probe."""
    with (
        kept_random_state([device]),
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
    copy.__class__ = version.cls
    for layer in copy.modules():
        layer.training = training
    leaves = {id(x): x.detach().requires_grad_() for x in tree_leaves(args) if _is_float(x) and x.requires_grad}
    args = tree_map_only(Tensor, lambda x: leaves.get(id(x), x), args)
    before, parameters = Snapshot(copy), [x for x in copy.parameters() if x.requires_grad]
    # Both versions start from one random state, so they draw the same dropout and output gradients.
    # Torch reads a parametrized weight several times in a call, and it may be random.
    with kept_random_state([device]), parametrize.cached():
        outputs, structure = tree_flatten(version.forward(copy, *args))
        loss = torch.stack([(y * torch.randn(y.shape).to(y)).sum() for y in outputs if _is_float(y)]).sum()
    gradients = torch.autograd.grad(loss, [*leaves.values(), *parameters], allow_unused=True)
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
