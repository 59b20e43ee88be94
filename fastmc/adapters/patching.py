"""`patch` and `unpatch`: finding a swap for each module, generating its class, and reporting the outcome."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import chain
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import type_before_parametrizations

from fastmc import notices
from fastmc.adapters.adapter import Adapter, adapter_of, original_class
from fastmc.adapters.candidates import Candidate, Swap, applied
from fastmc.adapters.classes import set_class, stored_forward_setters, with_parametrizations
from fastmc.adapters.families import (
    attention_gru,
    augru,
    coattention,
    dynamic_gru,
    interest_layers,
    linear_attention,
    recurrent_policy,
    torch_modules,
)
from fastmc.adapters.probe.probe import describe, mismatch
from fastmc.adapters.report import PatchReport
from fastmc.adapters.selection import Patterns, matched
from fastmc.adapters.transformers import encoder, unpadded_bert, unpadded_torch
from fastmc.adapters.trial.state import devices_of, preserved_random_state
from fastmc.adapters.trial.trial import Verdict, try_swaps
from fastmc.adapters.unsupported import NOTHING_FOUND, advice, missing_kernel

_FAMILIES = (
    torch_modules,
    encoder,
    linear_attention,
    coattention,
    attention_gru,
    dynamic_gru,
    interest_layers,
    augru,
    recurrent_policy,
)
# These are the adapters that do not depend on `skip_padding`.
_ORDINARY: tuple[Adapter, ...] = tuple(adapter for family in _FAMILIES for adapter in family.ADAPTERS)
_SKIPPING: tuple[Adapter, ...] = (*unpadded_torch.ADAPTERS, *unpadded_bert.ADAPTERS)
_ADAPTERS = {adapter.name: adapter for adapter in (*_SKIPPING, *_ORDINARY)}
# The generated classes are cached by family name and original class.
_REPLACEMENTS: dict[str, dict[type[Module], type[Module]]] = {}

_MOST_EXCESS = 1.03  # of the modules' times over the step's, before the report doubts them


def patch(
    model: Module,
    *,
    include: Patterns | None = None,
    exclude: Patterns = (),
    example: Callable[[Any], object] | None = None,
    skip_padding: bool = False,
) -> PatchReport:
    """Swap the modules of `model` that fastmc recognises for fused ones, in place.

    A swapped module is the same object with a new class, a subclass of its old one, so its parameters,
    `state_dict`, hooks and training mode do not change. Each recurrent or attention module is first compared with its
    replacement on small random inputs, and is left alone if their outputs or gradients differ. The random number
    generators are not disturbed. Call `patch` before wrapping the model in `torch.compile` or
    `DistributedDataParallel`.

    Args:
        model: The module to patch, together with all the modules inside it.
        include: One or more glob patterns for the names in `model.named_modules()`. Only the modules that match, and
            those inside them, are swapped. By default every module is included.
        exclude: Patterns for the modules to leave alone, with all that is inside them. It overrides `include`.
        example: A function that runs the model once when called as `example(model)`. Each swap is then compared and
            timed on the inputs that its module really gets. It stays only if it gives the same results, is no slower,
            and does not change the example's result. The function is called several times, and the model's weights,
            buffers and gradients are restored after each call. If it raises an error, nothing is swapped.
        skip_padding: Whether Transformer stacks run only on the positions that their padding masks keep. Their
            outputs then hold zeros in the padding.

    Returns:
        A `PatchReport` that says which modules were swapped, and why others were not. Print it for a summary.

    Raises:
        TypeError: If `model` is not a module, `example` is not a function, or a pattern is not a string.
        ValueError: If `example` is given for a model whose weights are lazy or on the meta device.

    Example:
        >>> import torch
        >>> import fastmc
        >>> model = torch.nn.ModuleDict({"rnn": torch.nn.GRU(4, 8), "head": torch.nn.Linear(8, 2)})
        >>> x = torch.ones(5, 3, 4)
        >>> before, _ = model["rnn"](x)
        >>> fastmc.patch(model)
        fastmc.patch: 1 swapped, 0 left alone
          swapped rnn: torch.nn.GRU
        >>> after, _ = model["rnn"](x)
        >>> torch.allclose(after, before, atol=1e-5)
        True
    """
    _check_model("patch", model)
    if example is not None:
        _check_example(model, example)
    excluded = matched(model, "exclude", exclude)
    included = matched(model, "include", [""] if include is None else include)
    return swap_selected(model, included, excluded, example, skip_padding)


def swap_selected(
    model: Module,
    included: set[int],
    excluded: set[int],
    example: Callable[[Any], object] | None = None,
    skip_padding: bool = False,
) -> PatchReport:
    """Do the work of `patch`. `included` and `excluded` hold the ids of modules."""
    candidates = {name: Candidate(module) for name, module in model.named_modules()}
    # The swaps are applied only temporarily here, so that an outer module is judged with its inner ones swapped.
    with preserved_random_state(devices_of(model)), ExitStack() as undo:
        for candidate in _children_first(candidates):
            _find_swaps(candidate, included, excluded, skip_padding)
            undo.enter_context(applied([candidate] if candidate.swaps else []))
    swappable = [x for x in candidates.values() if x.swaps]
    verdict = try_swaps(model, example, swappable) if example is not None and swappable else None
    for candidate in swappable:
        candidate.apply()
    notices.treat_as_one_model(model)
    return _report(candidates, included - excluded, verdict)


def unpatch(model: Module) -> None:
    """Undo `patch` in place, by giving each swapped module its original class again.

    The modules keep their current parameters. Layers that were constructed from `fastmc.nn` are not changed.

    Args:
        model: A patched module, or a copy of one, or one that was loaded from a pickle.

    Example:
        >>> import torch
        >>> import fastmc
        >>> rnn = torch.nn.LSTM(4, 8)
        >>> report = fastmc.patch(rnn)
        >>> type(rnn) is torch.nn.LSTM
        False
        >>> fastmc.unpatch(rnn)
        >>> type(rnn) is torch.nn.LSTM
        True
    """
    _check_model("unpatch", model)
    for module in model.modules():
        _undo_swap(module)


def _check_model(function: str, model: Module) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"{function}: model is a {type(model).__name__}, but must be a torch.nn.Module")


def _check_example(model: Module, example: object) -> None:
    if not callable(example) or isinstance(example, Module):
        raise TypeError(
            f"patch: example is a {type(example).__name__}, but must be a function that runs the model, "
            "such as lambda model: model(x)"
        )
    for name, x in chain(model.named_parameters(), model.named_buffers()):
        if is_lazy(x):
            raise ValueError(f"patch: an example would initialise {name}, which is lazy: run the model once first")
        if x.is_meta:
            raise ValueError(
                f"patch: an example needs values, but {name} is on the meta device: load the weights first"
            )


def _children_first(candidates: dict[str, Candidate]) -> list[Candidate]:
    """Order the candidates so that each comes after those inside it, since its swap may depend on theirs.

    Sorting by the number of submodules does that, even if a module has several parents.
    """
    return sorted(candidates.values(), key=lambda x: len(list(x.module.modules())))


def _undo_swap(module: Module) -> None:
    if (original := original_class(module)) is not type_before_parametrizations(module):
        set_class(module, with_parametrizations(module, original))


def _find_swaps(candidate: Candidate, included: set[int], excluded: set[int], skip_padding: bool) -> None:
    """Record on `candidate` the swaps that pass the probe, or the reason why none does.

    `included` and `excluded` hold the ids of modules.
    """
    module = candidate.module
    ordinary = [adapter for adapter in _ORDINARY if adapter.recognises(module)]
    skipping = [adapter for adapter in _SKIPPING if adapter.recognises(module)]
    # If a child skips its padding, this module is swapped even if it was not included. An `nn.Transformer` needs its
    # swap to stop the decoder from reading the zeros that the encoder writes in the padding.
    is_needed = skip_padding and skipping and any(adapter_of(x) in _SKIPPING for x in module.children())
    if id(module) in excluded or not (id(module) in included or is_needed):
        if ordinary and not _is_fused(module):
            candidate.reason = "it is excluded" if id(module) in excluded else "it is not included"
        return
    if (ordinary or skipping) and _is_fused(module):
        candidate.reason = "it is already fused"
    if skipping and adapter_of(module) not in _SKIPPING:
        if not skip_padding:
            candidate.note = "skip_padding=True would run it on the kept positions alone"
        elif _bypasses_excluded(module, excluded):
            candidate.refuse("a module inside it is excluded", skips_padding=True)
        else:
            with ExitStack() as undo:
                undo.callback(set_class, module, type(module))
                _undo_swap(module)
                _add_swap(candidate, skipping, skips_padding=True)
    if ordinary and not _is_fused(module):
        _add_swap(candidate, ordinary, skips_padding=False)
    candidate.reason = candidate.reason or _known_name_reason(module)


def _bypasses_excluded(module: Module, excluded: set[int]) -> bool:
    """Whether skipping the padding in `module` would bypass or change a module that the user has excluded.

    A child that is itself a stack is not searched, because it gets its own check.
    """
    parts = [x for x in module.children() if not any(adapter.recognises(x) for adapter in _SKIPPING)]
    return any(id(inner) in excluded for part in parts for inner in part.modules())


def _add_swap(candidate: Candidate, adapters: Sequence[Adapter], *, skips_padding: bool) -> None:
    """Add a swap for the first of `adapters` that has no obstacle and passes the probe, or record why none does."""
    module, reasons = candidate.module, []
    for adapter in adapters:
        withdraw = None
        try:
            if not (reason := _obstacle(module, adapter)):
                withdraw = adapter.approve(module)  # The probe needs this, to reach the fused code.
                replacement = with_parametrizations(module, _replacement(adapter.name, original_class(module)))
                if not adapter.is_probed or not (difference := mismatch(module, adapter, replacement)):
                    candidate.swaps.append(Swap(adapter, replacement, skips_padding))
                    candidate.note = candidate.note or adapter.note(module)
                    return
                reason = f"compared with {adapter.name}, {difference}"
        except Exception as error:  # An edited class can raise anything, which only shows that it is no match.
            reason = f"compared with {adapter.name}, the probe failed ({describe(error)})"
        if withdraw:
            withdraw()
        reasons.append(reason)
    candidate.refuse("; ".join(dict.fromkeys(reasons)), skips_padding=skips_padding)


def _is_fused(module: Module) -> bool:
    return (
        isinstance(module, tuple(adapter.fused for adapter in torch_modules.ADAPTERS)) or adapter_of(module) is not None
    )


def _obstacle(module: Module, adapter: Adapter) -> str | None:
    if isinstance(module, torch.jit.ScriptModule):
        return "it is compiled by TorchScript"
    if "forward" in vars(module) and not stored_forward_setters(module):
        return "its forward has been replaced on the instance"
    return adapter.obstacle(module)


def _report(candidates: dict[str, Candidate], selected: set[int], verdict: Verdict | None) -> PatchReport:
    report = PatchReport() if verdict is None else _timed_report(candidates, verdict)
    # Some of our own layers store their weights in a torch cell that they never call. It is not "unsupported".
    owners = [x.module for x in candidates.values() if type(x.module).__module__.startswith("fastmc.nn.")]
    selected = selected - {id(inner) for owner in owners for inner in owner.modules()}
    explained = {id(x.module) for x in candidates.values() if x.swaps or x.reason or x.note}
    for name, candidate in candidates.items():
        if candidate.swaps:
            report.swapped[name] = candidate.swaps[0].adapter.name
        elif candidate.reason:
            report.left[name] = candidate.reason
        elif id(candidate.module) in selected and (reason := missing_kernel(candidate.module)):
            report.unsupported[name] = reason
        if note := candidate.note or (id(candidate.module) in selected and advice(candidate.module, explained)):
            report.notes[name] = note
    if selected and not (report.swapped or report.left or report.unsupported or report.notes or owners):
        report.notes[""] = NOTHING_FOUND
    if verdict is not None and not verdict.is_repeatable:
        note = "the example's result changes from run to run, so it was checked for errors but not compared"
        report.notes[""] = f"{report.notes['']}; {note}" if "" in report.notes else note
    return report


def _timed_report(candidates: dict[str, Candidate], verdict: Verdict) -> PatchReport:
    """A report that holds only the figures which the example gave."""
    speedups = {name: x.speedup for name, x in candidates.items() if x.speedup is not None}
    seconds = {name: x.seconds for name, x in candidates.items() if x.seconds is not None}
    inner = {id(part) for name in seconds for child in candidates[name].module.children() for part in child.modules()}
    total = sum(value for name, value in seconds.items() if id(candidates[name].module) not in inner)
    # The modules and the step are timed apart, so noise can make the parts seem to take longer than the whole.
    step, doubt = max(total, *seconds.values(), verdict.step_seconds[1]), verdict.doubt
    if doubt is None and total > _MOST_EXCESS * verdict.step_seconds[1]:
        doubt = (
            f"the machine was noisy (the modules' times add up to {total / verdict.step_seconds[1]:.0%} of the step)"
        )
    shares = {name: value / step for name, value in seconds.items()}
    return PatchReport(speedups=speedups, shares=shares, step_seconds=verdict.step_seconds, doubt=doubt)


def _known_name_reason(module: Module) -> str | None:
    """The reason to report for a module that has a known family's class name, but that no adapter recognises."""
    name = type(module).__name__
    if any(name in adapter.class_names for adapter in _ADAPTERS.values()):
        return f"its parameters are not those of any {name} that fastmc knows"
    return None


def _replacement(family: str, original: type[Module]) -> type[Module]:
    if original not in (known := _REPLACEMENTS.setdefault(family, {})):
        known[original] = _subclass(family, original)
    return known[original]


def _subclass(family: str, original: type[Module]) -> type[Module]:
    """Generate the class that replaces `original`. `adapter_of` and `original_class` read the marks that it carries."""

    def reduce(module: Module, protocol: int) -> tuple[Any, ...]:
        # Pickle cannot find a generated class by name, so it stores how to generate it again.
        create = (restore, (family, original)) if adapter.is_approved(module) else (object.__new__, (original,))
        return *create, *object.__reduce_ex__(module, max(protocol, 2))[2:]

    def extra_repr(module: Module) -> str:
        return ", ".join(filter(None, [original.extra_repr(module), "patched by fastmc"]))

    adapter = _ADAPTERS[family]
    bases, attributes = adapter.subclass_parts(original)
    common = {"__module__": __name__, "__doc__": original.__doc__, "__reduce_ex__": reduce, "extra_repr": extra_repr}
    marks = {"_fastmc_adapter": adapter, "_fastmc_original": original}
    return type(original.__name__, bases, {**attributes, **common, **marks})


def restore(family: str, original: type[Module]) -> Module:
    """Create an empty swapped module, for pickle or `copy` to fill. Saved models refer to this function by name."""
    return object.__new__(_replacement(family, original))
