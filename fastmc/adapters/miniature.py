"""Smaller sizes for the probe's copy of a large module."""

from fractions import Fraction

from torch import Tensor
from torch.nn import Module

_FEW_VALUES = 2**18  # a module with no more than this is probed as it is
_NARROW = 16  # a size up to this stays
_LARGEST_TERM = 4  # sizes are related by ratios of numbers up to this, such as an LSTM's gates to a GRU's
_UNIT = 12  # which each of those numbers divides


def small_sizes(module: Module) -> dict[int, int]:
    """A new size for each large one in the tensors of `module`, or nothing if it is small already.

    Sizes in a simple ratio stay in it, so a weight of [4H,H] is still one. Where this guess at how a module is built
    goes wrong, the copy does not run.
    """
    attributes = [x for layer in module.modules() for x in vars(layer).values() if isinstance(x, Tensor)]
    tensors = [*module.parameters(), *module.buffers(), *attributes]
    if sum(x.numel() for x in tensors) <= _FEW_VALUES:
        return {}
    sizes: dict[int, int] = {}
    families = 0
    for size in sorted({size for x in tensors for size in x.shape if size > 0}):
        related = [small * ratio for known, small in sizes.items() if _is_simple(ratio := Fraction(size, known))]
        if whole := [int(x) for x in related if x.denominator == 1]:
            sizes[size] = whole[0]
        elif size <= _NARROW:
            sizes[size] = size
        else:
            families += 1
            sizes[size] = _UNIT * families
    return sizes


def _is_simple(ratio: Fraction) -> bool:
    return ratio.numerator <= _LARGEST_TERM
