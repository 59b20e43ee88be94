"""`freeze`: a patched copy of a model, whose weights are packed once."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Linear, Module, MultiheadAttention, Parameter, RNNBase, RNNCellBase
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import is_parametrized

from fastmc import nn, private, user_code
from fastmc.adapters.adapter import OutsideAdapter, adapter_of
from fastmc.adapters.families import torch_modules
from fastmc.adapters.patching import swap_selected
from fastmc.adapters.selection import Patterns, matched
from fastmc.adapters.transformers.layers import EncoderLayer
from fastmc.backends import FUSED_DTYPES, cpu
from fastmc.nn.memo import give_memo
from fastmc.ops import frozen_linear  # noqa: F401  Importing it makes `F.linear` take frozen weights.
from fastmc.runtime.arguments import check_choice
from fastmc.weights import FORMATS, FrozenWeight
from fastmc.weights.frozen import reload

_Model = TypeVar("_Model", bound=Module)


def freeze(
    model: _Model, *, weights: str = "float32", include: Patterns | None = None, exclude: Patterns = ()
) -> _Model:
    """Return a patched copy of `model` for inference on a CPU, with its weights packed once.

    It packs the weights of recurrent layers, cells, attention, fastmc's own modules and plain `Linear` layers. A layer
    with your own code in it, such as a hook or another `forward`, is left as it is. The copy is in evaluation mode,
    keeps the options of an earlier `patch`, and refuses a backward pass. Its inputs, states and outputs keep their
    dtype.

    Reading a packed weight gives its rounded values, and `load_state_dict` is the only way to change it. The copy's
    `state_dict` has the usual names and float tensors.

    Args:
        model: The model, on a CPU. It is not changed.
        weights: The format of the packed weights: `"float32"`, `"float16"`, `"bfloat16"` or `"int8"`.
        include: One or more glob patterns for the names in `model.named_modules()`. Only the modules that match, and
            those inside them, are frozen. By default every module is included.
        exclude: Patterns for the modules to leave alone, with all that is inside them. It overrides `include`.

    Returns:
        The frozen copy.

    Raises:
        TypeError: `model` is not a module, or a weight to pack is float64.
        ValueError: The format is unknown, the model is not on a CPU, or a weight is not finite.

    Example:
        >>> import torch
        >>> import fastmc
        >>> model = torch.nn.LSTM(32, 64)
        >>> served = fastmc.freeze(model, weights="int8")
        >>> x = torch.randn(10, 1, 32)
        >>> torch.allclose(served(x)[0], model(x)[0], atol=0.02)
        True
    """
    _check(model, weights)
    cpu.module()  # This raises if the kernels are not built.
    # The copy shares the model's parameters at first, so that no float copy is made of a weight that will be packed.
    shared: dict[int, Any] = {id(x): x for x in model.parameters()}
    for module in model.modules():  # Pruning keeps a computed weight in an attribute, which `deepcopy` would refuse.
        shared |= {id(x): x.detach().clone() for x in vars(module).values() if isinstance(x, Tensor) and not x.is_leaf}
    frozen = copy.deepcopy(model, dict(shared)).eval()
    excluded = matched(frozen, "exclude", exclude, "freeze")
    included = matched(frozen, "include", [""] if include is None else include, "freeze")
    swap_selected(frozen, included, excluded)
    _replace_parameters(frozen, included - excluded, weights)
    if not any(isinstance(x, FrozenWeight) for x in frozen.parameters()):
        warnings.warn("fastmc.freeze found no weight that it can pack, so the copy is only patched", stacklevel=2)
    return frozen


def _check(model: Module, weights: str) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"freeze: model is a {type(model).__name__}, but must be a torch.nn.Module")
    check_choice("freeze", "weights", weights, tuple(FORMATS))
    for name, x in chain(model.named_parameters(), model.named_buffers()):
        if is_lazy(x):
            raise ValueError(f"freeze: {name} is lazy, so it has no values yet: run the model once first")
        if not x.is_cpu:
            raise ValueError(f"freeze: {name} is on {x.device}, but a frozen model runs on a CPU: move it there first")


def _replace_parameters(model: Module, selected: set[int], format: str) -> None:
    """Give every parameter a packed or a plain copy. One that several modules share stays shared where it can."""
    copies: dict[tuple[int, Any], Tensor] = {}
    originals = list(model.parameters())  # This keeps their ids valid.
    owned = dict(chain.from_iterable(_owned_layers(module) for module in model.modules()))
    for path, module in model.named_modules():
        is_selected = id(module) in selected and owned.get(id(module), ()) is not None
        packed = set(_packable(module)) if is_selected else set()
        for name, x in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            is_packed = name in packed and type(x) in (Parameter, FrozenWeight) and x.dim() == 2 and x.numel() > 0
            widths = tuple(owned.get(id(module)) or ()) if is_packed else None
            if (id(x), widths) not in copies:
                label = f"{path}.{name}".lstrip(".")
                copies[id(x), widths] = _plain_copy(x) if widths is None else _packed(x, format, label, widths)
            setattr(module, name, copies[id(x), widths])
        if packed:
            module.register_load_state_dict_pre_hook(reload)
        if (packed and isinstance(module, (RNNBase, RNNCellBase))) or (
            is_selected and isinstance(module, EncoderLayer)
        ):
            give_memo(module)
        if isinstance(module, RNNBase) and not is_parametrized(module):
            private.relist_rnn_weights(module)
    # A model may also keep parameters in attributes of its own, such as a list. Those must not lead back to the
    # original.
    plain = {key: x for (key, widths), x in copies.items() if widths is None}
    plain = {key: x for (key, _), x in copies.items()} | plain
    for module in model.modules():
        private.replace_listed_tensors(module, plain)
    del originals


def _plain_copy(x: Tensor) -> Tensor:
    with torch.inference_mode(False):
        return copy.deepcopy(x) if type(x) is not Parameter else Parameter(x.detach().clone(), requires_grad=False)


def _packed(x: Tensor, format: str, name: str, widths: Sequence[int]) -> FrozenWeight:
    if x.dtype not in FUSED_DTYPES:
        raise TypeError(f"freeze: {name} has dtype {x.dtype}, but must be float32, float16 or bfloat16")
    return FrozenWeight.of(x, format, name, widths)


def _packable(module: Module) -> Iterator[str]:
    """The names of the module's own parameters that only stock code reads, and only as the weight of a product."""
    if is_parametrized(module):
        return
    if isinstance(module, (RNNBase, RNNCellBase, MultiheadAttention)):
        # A user's subclass may wrap the stock code. The probe has then shown that it reaches ours.
        adapter = next((x for x in torch_modules.ADAPTERS if isinstance(module, x.fused)), None)
        stock: Any = adapter and (adapter.stock if adapter_of(module) else adapter.fused)
        is_plain = stock is not None and not user_code.skipped_code(module, stock, private.RNN_WEIGHT_METHODS)
    else:
        kinds = [kind for kind in (Linear, nn.GatedGRU, nn.EpisodicMemory) if isinstance(module, kind)]
        is_plain = bool(kinds) and not user_code.skipped_code(module, kinds[0])
    if is_plain:
        yield from (name for name, _ in module.named_parameters(recurse=False, remove_duplicate=False))


def _owned_layers(module: Module) -> Iterator[tuple[int, Sequence[int] | None]]:
    """The layers whose weights `module` reads without calling them.

    Each id comes with the widths of the blocks of columns that the kernels multiply by separately, or with None if the
    layer must stay unpacked.
    """
    if isinstance(module, nn.EpisodicMemory) and not module._has_user_code():
        size = module.hidden_size
        yield id(module.gate_hidden), [size] * 7 + [1, 1] if module.variant == "dmn" else [size] * 4
        if isinstance(module.update, torch.nn.ModuleList):
            yield from ((id(layer), [size] * 3) for layer in module.update)
    elif isinstance(module, MultiheadAttention):
        if not any(_packable(module)):
            yield id(module.out_proj), None
    elif isinstance(adapter_of(module), OutsideAdapter):
        # Its adapter rearranges the weights on every call, which would unpack them.
        yield from ((id(layer), None) for layer in module.modules())
