"""Caches for what follows from the shapes of a call's tensors, and the keys of those caches."""

from collections.abc import Callable
from typing import TypeVar

from fastmc.backends import cpu

CAPACITY = 512  # entries in each cache
_Value = TypeVar("_Value")
_caches: list["SignatureCache[object]"] = []

# `signature(*values)` is bytes that hold everything about the values except what their tensors contain: each
# tensor's device, dtype, sizes, strides, alignment to 16 bytes and `requires_grad`, and the value of each None,
# bool, int, float, str and tuple. It is None for any other value, and for a tensor whose memory does not simply
# hold its elements: a subclass, or a sparse, nested, meta, lazily negated or lazily zero one.
signature: Callable[..., bytes | None] = cpu.module().signature if cpu.is_built() else lambda *_: None


class SignatureCache(dict[bytes | None, _Value]):
    """A dict that never holds more than `CAPACITY` entries. Read it with `get`."""

    def __init__(self) -> None:
        _caches.append(self)  # type: ignore[arg-type]

    def keep(self, key: bytes | None, value: _Value) -> None:
        """Store `value`, unless the call had no signature."""
        if key is not None:
            # Starting afresh needs no lock and no bookkeeping on a hit. It costs a call in steady use one miss.
            if len(self) >= CAPACITY:
                self.clear()
            self[key] = value


def clear_caches() -> None:
    for cache in _caches:
        cache.clear()
