"""Checking that a Transformer layer gives the same result on its gathered rows as on the padded batch.

It does if every part that it calls treats each position independently. Torch's linear layers, norms and activations are
known to do so. A layer with any other part, such as a LoRA wrapper, is probed once, on a copy with random parameters.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module

from fastmc import private, user_code
from fastmc.adapters.probe.copying import Snapshot, random_copy
from fastmc.adapters.probe.probe import describe, isolated
from fastmc.runtime.comparing import worst_error
from fastmc.unpadded import Rows

_CPU = torch.device("cpu")
_NORMS = torch.nn.LayerNorm, torch.nn.RMSNorm
_ROWWISE = {
    *(getattr(torch.nn, name) for name in ("Linear", "Dropout", "Identity", "ReLU", "GELU", "SiLU", "Sequential")),
    *_NORMS,
}
# The probe's batch is mostly padding, so that a statistic of the whole batch, such as its range, depends on that.
_PROBED_LENGTH, _PROBED_POSITIONS = 16, ((0, 1, 5), (14, 15), (2,))
_TOLERANCE = 1e-4  # This is a fraction of the largest value.


class _Verdict(NamedTuple):
    parts: list[Any]  # The unfamiliar parts that the layer had when it was probed, by id, and their code.
    difference: str | None


# A layer's verdict is cached until its unfamiliar parts change.
_VERDICTS: WeakKeyDictionary[Module, _Verdict] = WeakKeyDictionary()


class LayerKind(ABC):
    """One kind of layer: the two ways to run it, and the check that they agree."""

    @abstractmethod
    def padded(self, layer: Any, x: Tensor, kept: Tensor) -> Tensor:
        """Run the layer's own code on `x` [B,T,width]. `layer` is a throwaway copy, so this may modify it."""

    @abstractmethod
    def unpadded(self, layer: Any, x: Tensor, rows: Rows) -> Tensor:
        """Run our code for the layer on the gathered rows `x` [rows,width]."""

    def is_rowwise(self, cls: type) -> bool:
        """Whether this class's stock code is known to treat each position independently."""
        return cls in _ROWWISE

    def _knows(self, part: Module) -> bool:
        stock = next(filter(self.is_rowwise, type(part).__mro__), None)
        if stock is None or user_code.other_code(part, stock):
            return False
        return stock not in _NORMS or len(vars(part)["normalized_shape"]) == 1

    def unfamiliar_functions(self, layer: Any) -> dict[str, Any]:
        """The plain functions that the layer calls and that need a probe, by name."""
        return {}

    def layer_obstacle(self, name: str, layer: Module, width: int, checked: Sequence[Module] = ()) -> str | None:
        """The reason why `layer` must run padded, or None. The caller has found the code of the `checked` parts stock.

        This is checked on every call, since hooks and wrappers can be added at any time.
        """
        functions, modules = self.unfamiliar_functions(layer), []
        for part in private.all_modules(layer):
            if "forward" in vars(part):
                return f"the forward of {_path(name, layer, part)} has been replaced on the instance"
            if user_code.is_hooked(part):
                return f"{_path(name, layer, part)} has hooks, which expect padded tensors"
            if part not in checked and not self._knows(part):
                modules.append(part)
        if not functions and not modules:
            return None
        if private.is_replica(layer):
            return f"{name} is copied for each call, and would be probed each time"
        parts = [*map(id, functions.values()), *((id(x), type(x), user_code.code_of(type(x))) for x in modules)]
        if layer not in _VERDICTS or _VERDICTS[layer].parts != parts:
            _VERDICTS[layer] = _Verdict(parts, self.difference(layer, width))
        if (difference := _VERDICTS[layer].difference) is None:
            return None
        suspects = [*(f"{name}.{path}" for path in functions), *(_path(name, layer, part) for part in modules)]
        return f"{name} {difference}: see {', '.join(suspects)}"

    def difference(self, layer: Module, width: int) -> str | None:
        """How `padded` and `unpadded` differ on a copy of `layer`, or None. Both modes are tried, with dropout off."""
        with isolated(_CPU):
            x = torch.randn(len(_PROBED_POSITIONS), _PROBED_LENGTH, width, dtype=torch.float32, requires_grad=True)
            kept = torch.tensor([[step in steps for step in range(_PROBED_LENGTH)] for steps in _PROBED_POSITIONS])
            rows = Rows(kept)
            try:
                copy = random_copy(layer, _CPU, torch.float32)
                for training in (False, True):
                    _set_mode_without_dropout(copy, training)
                    random_state = torch.get_rng_state()
                    expected = self.padded(copy, x, kept)[kept]
                    # Stochastic depth at a low rate may drop nothing here, so equal values would prove nothing.
                    if not torch.get_rng_state().equal(random_state):
                        return "draws random numbers outside torch.nn.Dropout"
                    got = self.unpadded(copy, rows.gather(x), rows)
                    if not _is_close(got, expected):
                        return "gives other values without its padding"
                    if expected.requires_grad and not _is_close(*(_gradient(y, x)[kept] for y in (got, expected))):
                        return "gives other gradients without its padding"
                before = Snapshot(copy)
                self.unpadded(copy, rows.gather(x), rows)
            except Exception as error:  # An unfamiliar part can raise anything, and the layer then runs padded.
                return f"fails the probe ({describe(error)})"
        return f"stores {', '.join(sorted(stored))} at each call" if (stored := before.changed()) else None


def _is_close(got: Tensor, expected: Tensor) -> bool:
    return worst_error([got], [expected]).relative <= _TOLERANCE


def _gradient(output: Tensor, x: Tensor) -> Tensor:
    weights = torch.arange(output.numel()).view_as(output).sin()
    return torch.autograd.grad(output, x, weights.to(output), materialize_grads=True)[0]


def _path(name: str, layer: Module, part: Module) -> str:
    return str(next(path for path, module in layer.named_modules(prefix=name) if module is part))


def _set_mode_without_dropout(layer: Module, training: bool) -> None:
    for part in layer.modules():
        part.training = training and not isinstance(part, (torch.nn.Dropout, torch.nn.MultiheadAttention))
        if isinstance(part, torch.nn.Dropout):
            part.p = 0.0  # An attention module may read this without calling the dropout module.
