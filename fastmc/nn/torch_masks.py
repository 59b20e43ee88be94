"""Masks in the convention of torch's attention modules: True hides a key, and floats are added to the scores."""

from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.weak import WeakTensorKeyDictionary

from fastmc import notices, private, tracing

_HIDING_THRESHOLD = -1e4  # An entry of a float mask at or below this gives its key no weight, in any dtype.
_NEGLIGIBLE = -30.0  # One at or below this gives it none that float32 can show, unless the scores are as large.
_Mask = TypeVar("_Mask", Tensor, Tensor | None)
# For each mask on a GPU that came with `is_causal=True`: its edit count, and whether it was then the causal one.
_COMPARED = WeakTensorKeyDictionary()


def is_mask(mask: Any) -> bool:
    return isinstance(mask, Tensor) and (mask.dtype == torch.bool or mask.is_floating_point())


def hidden_by(mask: Tensor) -> Tensor:
    """Where a mask hides a key."""
    return mask if mask.dtype == torch.bool else mask <= _HIDING_THRESHOLD


def is_negligible(mask: Tensor) -> Tensor:
    """Where a mask is meant to hide a key, although it may not quite do so."""
    return mask if mask.dtype == torch.bool else mask <= _NEGLIGIBLE


def adds_no_bias(mask: Tensor) -> bool:
    """Whether every entry of a mask either hides its key or is zero. For a float mask, this waits for a GPU."""
    return not mask.is_floating_point() or bool(((mask == 0) | hidden_by(mask)).all())


def additive(mask: _Mask, dtype: torch.dtype) -> _Mask:
    """The mask as floats to add to the scores, which is the form that torch passes to subclasses and hooks."""
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, -torch.inf)


def with_bias(allowed: Tensor | None, bias: Tensor) -> Tensor:
    """Combine a mask in the ops' convention, where True keeps a key, with a bias on the scores."""
    if allowed is None:
        return bias
    return torch.where(allowed, bias, -torch.inf) if allowed.dtype == torch.bool else allowed + bias


def future(rows: int, columns: int, device: torch.device) -> Tensor:
    """The causal mask, as bools."""
    return torch.ones((rows, columns), dtype=torch.bool, device=device).triu(1)


def with_future_hidden(mask: Tensor | None, rows: int, columns: int, device: torch.device) -> Tensor:
    """One mask with the effect of `mask` and of `is_causal` together."""
    later = future(rows, columns, device)
    return later if mask is None else mask | later if mask.dtype == torch.bool else mask.masked_fill(later, -torch.inf)


def simplified(module: Module, mask: Tensor | None, is_causal: bool | None) -> tuple[Tensor | None, bool]:
    """Replace a plain causal mask by the flag, which has faster kernels. Any other mask and the flag both apply.

    Reading a mask waits for a GPU. So there it is read only where torch would read it, which is if `is_causal` is None,
    or if `is_causal` is True, and then only the first time that a layer meets it.
    """
    if mask is None or not tracing.can_read_values(mask) or (is_causal is False and not mask.is_cpu):
        return mask, bool(is_causal)
    if not is_causal:
        is_plain = not mask.requires_grad and _equals_the_causal_mask(mask)
        return None if is_plain else mask, is_plain
    if _hides_just_the_future(mask) if mask.is_cpu else _remembered_comparison(mask):
        return mask if mask.requires_grad else None, True
    notices.warn_once(
        module,
        "is_causal=True came with a mask that is not the causal one, so both apply. "
        "Torch ignores one or the other, depending on the mode. Pass is_causal=False if only the mask should apply.",
    )
    return mask, True


def _equals_the_causal_mask(mask: Tensor) -> bool:
    if mask.dim() != 2:
        return False
    return mask.equal(torch.full_like(mask, True if mask.dtype == torch.bool else -torch.inf).triu_(1))


def _hides_just_the_future(mask: Tensor) -> bool:
    """A looser test than equality: beside the flag, a mask for each head or a large finite number is causal too."""
    if _equals_the_causal_mask(mask):
        return True
    return bool(torch.where(future(mask.shape[-2], mask.shape[-1], mask.device), hidden_by(mask), mask == 0).all())


def _remembered_comparison(mask: Tensor) -> bool:
    """An edit that moves no counter goes unseen. The flag alone then applies, which is what the caller promised."""
    edits = 0 if mask.is_inference() else private.edit_count(mask)
    compared_at, is_causal = _COMPARED.get(mask, (None, False))
    if compared_at != edits:
        _COMPARED[mask] = edits, (is_causal := _hides_just_the_future(mask))
    return bool(is_causal)
