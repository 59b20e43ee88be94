"""Choosing smaller sizes for the probe's copy of a large module, so that probing takes little time and memory."""

from fractions import Fraction

from torch import Tensor
from torch.nn import Module

_FEW_VALUES = 2**18  # A module with at most this many values is probed at its real size.
_NARROW = 16  # A size up to this is not reduced.
_LARGEST_TERM = 4  # Two sizes are related if their ratio has terms up to this, since an LSTM has four gates.
_UNIT = 12  # New sizes start from multiples of this, which every such term divides.


def small_sizes(module: Module) -> dict[int, int]:
    """Map each size in the tensors of `module` to a small one. The map is empty if the module is already small.

    Sizes in a simple ratio stay in that ratio, so a weight of shape [4H,H] still has that form. This is only a guess at
    how the module is built. If it is wrong the copy fails to run, and the probe then uses the real sizes.
    """
    attributes = [x for layer in module.modules() for x in vars(layer).values() if isinstance(x, Tensor)]
    tensors = [*module.parameters(), *module.buffers(), *attributes]
    if sum(x.numel() for x in tensors) <= _FEW_VALUES:
        return {}
    sizes: dict[int, int] = {}
    unrelated_sizes = 0
    for size in sorted({size for x in tensors for size in x.shape if size > 0}):
        related = [small * ratio for known, small in sizes.items() if _is_simple(ratio := Fraction(size, known))]
        if whole := [int(x) for x in related if x.denominator == 1]:
            sizes[size] = whole[0]
        elif size <= _NARROW:
            sizes[size] = size
        else:
            unrelated_sizes += 1
            sizes[size] = _UNIT * unrelated_sizes
    return sizes


def _is_simple(ratio: Fraction) -> bool:
    return ratio.numerator <= _LARGEST_TERM
