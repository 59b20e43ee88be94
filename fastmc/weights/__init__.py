"""Weights with a format. A live weight is an ordinary tensor, and a frozen one is packed once for the CPU kernels."""

from fastmc.weights.frozen import FrozenWeight, has_frozen, thawed
from fastmc.weights.rounding import FORMATS

__all__ = ["FORMATS", "FrozenWeight", "has_frozen", "thawed"]
