"""Checking that a Transformer layer gives the same result on its gathered rows as on the padded batch.

It does if every part that it calls treats each position independently. Torch's linear layers, norms and activations are
known to do so. A layer with any other part, such as a LoRA wrapper, is probed once, on a copy with random parameters.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module

from fastmc import private
from fastmc.adapters.probe.copying import Snapshot, random_copy
from fastmc.adapters.probe.probe import describe, isolated
from fastmc.unpadded import Rows

_CPU = torch.device("cpu")
_ROWWISE = {
    getattr(torch.nn, name).forward for name in ("Linear", "Dropout", "Identity", "ReLU", "GELU", "SiLU", "Sequential")
}
_NORMS = torch.nn.LayerNorm.forward, torch.nn.RMSNorm.forward
# The probe's batch is mostly padding, so that a statistic of the whole batch, such as its range, depends on that.
_PROBED_LENGTH, _PROBED_POSITIONS = 16, ((0, 1, 5), (14, 15), (2,))
_TOLERANCE = 1e-4  # This is a fraction of the largest value.


class _Verdict(NamedTuple):
    parts: list[tuple[int, type]]  # The id and type of each unfamiliar part that the layer had when it was probed.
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

    def knows(self, part: Module) -> bool:
        """Whether `part` needs no probe, although it is not among the modules in `_ROWWISE`."""
        return type(part).forward in _NORMS and len(vars(part)["normalized_shape"]) == 1

    def unfamiliar_functions(self, layer: Any) -> dict[str, Any]:
        """The plain functions that the layer calls and that need a probe, by name."""
        return {}

    def is_harmless(self, hook: Any) -> bool:
        """Whether the layer can skip its padding in spite of this hook."""
        return False

    def layer_obstacle(self, name: str, layer: Module, width: int) -> str | None:
        """The reason why `layer` must run padded, or None.

        This is checked on every call, since hooks and wrappers can be added at any time.
        """
        functions, modules = self.unfamiliar_functions(layer), []
        for part in private.all_modules(layer):
            if private.has_call_hooks(part) and not all(map(self.is_harmless, private.call_hooks(part))):
                return f"{_path(name, layer, part)} has hooks, which expect padded tensors"
            if "forward" in vars(part):
                return f"the forward of {_path(name, layer, part)} has been replaced on the instance"
            if type(part).forward not in _ROWWISE and not self.knows(part):
                modules.append(part)
        if not functions and not modules:
            return None
        if private.is_replica(layer):
            return f"{name} is copied for each call, and would be probed each time"
        parts = [(id(part), type(part)) for part in (*functions.values(), *modules)]
        if layer not in _VERDICTS or _VERDICTS[layer].parts != parts:
            _VERDICTS[layer] = _Verdict(parts, self.difference(layer, width))
        if (difference := _VERDICTS[layer].difference) is None:
            return None
        suspects = [*(f"{name}.{path}" for path in functions), *(_path(name, layer, part) for part in modules)]
        return f"{name} {difference}: see {', '.join(suspects)}"

    def difference(self, layer: Module, width: int) -> str | None:
        """How `padded` and `unpadded` differ on a copy of `layer`, or None. Both modes are tried, with dropout off."""
        with isolated(_CPU), torch.no_grad():
            x = torch.randn(len(_PROBED_POSITIONS), _PROBED_LENGTH, width, dtype=torch.float32)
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
                    if not (got - expected).abs().max() <= _TOLERANCE * expected.abs().max():
                        return "gives other values without its padding"
                before = Snapshot(copy)
                self.unpadded(copy, rows.gather(x), rows)
            except Exception as error:  # An unfamiliar part can raise anything, and the layer then runs padded.
                return f"fails the probe ({describe(error)})"
        return f"stores {', '.join(sorted(stored))} at each call" if (stored := before.changed()) else None


def _path(name: str, layer: Module, part: Module) -> str:
    return str(next(path for path, module in layer.named_modules(prefix=name) if module is part))


def _set_mode_without_dropout(layer: Module, training: bool) -> None:
    for part in layer.modules():
        part.training = training and not isinstance(part, (torch.nn.Dropout, torch.nn.MultiheadAttention))
        if isinstance(part, torch.nn.Dropout):
            part.p = 0.0  # An attention module may read this without calling the dropout module.
