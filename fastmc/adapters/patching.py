"""`patch`."""

from typing import Any

import torch
from torch.nn import Module
from torch.nn.utils.parametrize import is_parametrized

from fastmc import nn
from fastmc.adapters import (
    attention_gru,
    augru,
    coattention,
    dynamic_gru,
    interest_layers,
    linear_attention,
    torch_modules,
    transformer,
    unpadded,
)
from fastmc.adapters.adapter import Adapter, adapter_of, original_class
from fastmc.adapters.probe import describe, mismatch
from fastmc.adapters.report import PatchReport

_FAMILIES = (
    torch_modules,
    transformer,
    linear_attention,
    coattention,
    attention_gru,
    dynamic_gru,
    interest_layers,
    augru,
)
_ORDINARY: tuple[Adapter, ...] = tuple(adapter for family in _FAMILIES for adapter in family.ADAPTERS)
_ADAPTERS = {adapter.name: adapter for adapter in (*unpadded.ADAPTERS, *_ORDINARY)}
_REPLACEMENTS: dict[str, dict[type[Module], type[Module]]] = {}  # by family and original class


def patch(model: Module, *, skip_padding: bool = False) -> PatchReport:
    """Swap the modules of `model` that fastmc knows for fused ones, in place, and say what was done.

    A swapped module is the same object with a new class, a subclass of its old one, so its parameters,
    `state_dict`, hooks and mode stay as they are. Each is first compared with its replacement on a small
    probe, outputs and gradients, and left alone if they differ. The random state is not disturbed.
    """
    if not isinstance(model, Module):
        raise TypeError(f"patch: model is a {type(model).__name__}, but must be a torch.nn.Module")
    # Children go first, since an adapter may build on their swap.
    modules = dict(model.named_modules())
    outcomes, notes = {}, {}
    for name, module in reversed(modules.items()):
        family, notes[name] = _skip_padding(module, skip_padding)
        outcomes[name] = (True, family) if family else _swap(module, _ORDINARY)
    report = PatchReport()
    for name in modules:
        swapped, text = outcomes[name]
        if text:
            (report.swapped if swapped else report.left)[name] = text
        if note := notes[name]:
            report.notes[name] = note
    return report


def _skip_padding(module: Module, is_wanted: bool) -> tuple[str | None, str | None]:
    """The family, if `module` was swapped for one that skips its padding, or else a note for the report."""
    if adapter_of(module) in unpadded.ADAPTERS or not any(x.recognises(module) for x in unpadded.ADAPTERS):
        return None, None
    if not is_wanted:
        return None, "skip_padding=True would run it on the kept positions alone"
    current, module.__class__ = type(module), original_class(module)
    swapped, text = _swap(module, unpadded.ADAPTERS)
    if swapped:
        return text, None
    module.__class__ = current
    return None, f"it cannot skip its padding: {text}"


def _swap(module: Module, adapters: tuple[Adapter, ...]) -> tuple[bool, str | None]:
    """True and the family, or False and the reason. An unrelated module needs no reason."""
    reasons = []
    for adapter in adapters:
        if adapter.recognises(module):
            if not (reason := _objection(module, adapter)):
                module.__class__ = _replacement(adapter.name, type(module))
                return True, adapter.name
            reasons.append(reason)
    return False, "; ".join(dict.fromkeys(reasons)) or _near_miss(module)


def _objection(module: Module, adapter: Adapter) -> str | None:
    if isinstance(module, (nn.GRU, nn.LSTM, nn.MultiheadAttention)) or adapter_of(module):
        return "it is already fused"
    if isinstance(module, torch.jit.ScriptModule):
        return "it is compiled by TorchScript"
    if "forward" in vars(module):
        return "its forward has been replaced on the instance"
    if is_parametrized(module):
        return "its parametrizations depend on its class: patch first, then register them"
    try:
        if obstacle := adapter.obstacle(module):
            return obstacle
        if not adapter.is_probed:
            return None
        difference = mismatch(module, adapter, _replacement(adapter.name, type(module)))
    except Exception as error:  # an edited class can break any assumption, and is then no match
        difference = f"the probe failed ({describe(error)})"
    return difference and f"compared with {adapter.name}, {difference}"


def _near_miss(module: Module) -> str | None:
    name = type(module).__name__
    if any(name in adapter.class_names for adapter in _ADAPTERS.values()):
        return f"its parameters are not those of any {name} that fastmc knows"
    return None


def _replacement(family: str, original: type[Module]) -> type[Module]:
    if original not in (known := _REPLACEMENTS.setdefault(family, {})):
        known[original] = _subclass(family, original)
    return known[original]


def _subclass(family: str, original: type[Module]) -> type[Module]:
    if original is torch.nn.MultiheadAttention:
        return nn.MultiheadAttention

    def reduce(module: Module, protocol: int) -> tuple[Any, ...]:
        # Pickle cannot find a generated class by name, so it stores how to generate it again.
        return restore, (family, original), *object.__reduce_ex__(module, max(protocol, 2))[2:]

    adapter = _ADAPTERS[family]
    bases, attributes = adapter.subclass_parts(original)
    common = {"__module__": __name__, "__doc__": original.__doc__, "__reduce_ex__": reduce}
    marks = {"_fastmc_adapter": adapter, "_fastmc_original": original}
    return type(original.__name__, bases, {**attributes, **common, **marks})


def restore(family: str, original: type[Module]) -> Module:
    """An empty swapped module, for pickle and copy to fill. Saved models refer to this function by name."""
    return object.__new__(_replacement(family, original))
