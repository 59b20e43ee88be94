"""Whether a layer gives the same on its gathered rows as on the padded batch.

It does if each part that is called treats every position by itself. That is known of torch's linear layers, norms and
activations. A layer with any other part, such as a LoRA wrapper, is probed once, on a copy with random parameters.
"""

from abc import ABC, abstractmethod
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module

from fastmc import private
from fastmc.adapters.probe import describe, isolated
from fastmc.adapters.stand_in import Snapshot, stand_in
from fastmc.unpadded import Rows

_CPU = torch.device("cpu")
_ROWWISE = {
    getattr(torch.nn, name).forward for name in ("Linear", "Dropout", "Identity", "ReLU", "GELU", "SiLU", "Sequential")
}
_NORMS = torch.nn.LayerNorm.forward, torch.nn.RMSNorm.forward
# The probe's batch is mostly padding, so that a statistic of the whole batch, such as its range, depends on that.
_PROBED_LENGTH, _PROBED_POSITIONS = 16, ((0, 1, 5), (14, 15), (2,))
_TOLERANCE = 1e-4  # as a share of the largest value

# For each probed layer, the unfamiliar parts that it had then, and what the probe found.
_VERDICTS: WeakKeyDictionary[Module, tuple[list[tuple[int, type]], str | None]] = WeakKeyDictionary()


class LayerKind(ABC):
    """The two ways to run one kind of layer, for the probe to compare."""

    @abstractmethod
    def padded(self, layer: Any, x: Tensor, kept: Tensor) -> Tensor:
        """The layer's own code on [B,T,width]. The layer is a copy, which this may change."""

    @abstractmethod
    def unpadded(self, layer: Any, x: Tensor, rows: Rows) -> Tensor:
        """Our code on [rows,width]."""

    def knows(self, part: Module) -> bool:
        """Whether `part`, which is none of torch's linear layers and activations, needs no probe either."""
        return type(part).forward in _NORMS and len(vars(part)["normalized_shape"]) == 1

    def unfamiliar_functions(self, layer: Any) -> dict[str, Any]:
        """What the layer calls that is no module and needs a probe, by name."""
        return {}

    def is_harmless(self, hook: Any) -> bool:
        return False

    def layer_obstacle(self, name: str, layer: Module, width: int) -> str | None:
        """Why `layer` must run padded. This is asked at every call, since hooks and wrappers can come at any time."""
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
        if layer not in _VERDICTS or _VERDICTS[layer][0] != parts:
            _VERDICTS[layer] = parts, self.difference(layer, width)
        if (difference := _VERDICTS[layer][1]) is None:
            return None
        suspects = [*(f"{name}.{path}" for path in functions), *(_path(name, layer, part) for part in modules)]
        return f"{name} {difference}: see {', '.join(suspects)}"

    def difference(self, layer: Module, width: int) -> str | None:
        """How the two ways differ on a copy of `layer`, with dropout off, in eval and in training mode."""
        with isolated(_CPU), torch.no_grad():
            x = torch.randn(len(_PROBED_POSITIONS), _PROBED_LENGTH, width, dtype=torch.float32)
            kept = torch.tensor([[step in steps for step in range(_PROBED_LENGTH)] for steps in _PROBED_POSITIONS])
            rows = Rows(kept)
            try:
                copy = stand_in(layer, _CPU, torch.float32)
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
            except Exception as error:  # an unfamiliar part can break any assumption
                return f"fails the probe ({describe(error)})"
        return f"stores {', '.join(sorted(stored))} at each call" if (stored := before.changed()) else None


def _path(name: str, layer: Module, part: Module) -> str:
    return str(next(path for path, module in layer.named_modules(prefix=name) if module is part))


def _set_mode_without_dropout(layer: Module, training: bool) -> None:
    for part in layer.modules():
        part.training = training and not isinstance(part, (torch.nn.Dropout, torch.nn.MultiheadAttention))
        if isinstance(part, torch.nn.Dropout):
            part.p = 0.0  # attention may read this without calling the module
