"""Signatures, which are the keys that identify alike calls, and the bounded caches that they index.

Whatever follows from a call's shapes, dtypes and options, such as its plan, is worked out once and cached here.
"""

from collections.abc import Callable
from typing import TypeVar

from fastmc.backends import cpu

CAPACITY = 512  # entries in each cache
_Value = TypeVar("_Value")
_caches: list["SignatureCache[object]"] = []

# `signature(*values)` returns bytes that encode everything about the values except the contents of their tensors: each
# tensor's device, dtype, sizes, strides, alignment to 16 bytes and `requires_grad`, and the value of each None, bool,
# int, float, str and tuple. It returns None for any other type, and for a tensor whose memory is not simply its
# elements: a subclass, or a sparse, nested, meta, lazily negated or lazily zero tensor. It is written in C++
# (csrc/cpu/runtime/signature.cpp) because every call of every op runs it. Without the CPU module, nothing is cached.
signature: Callable[..., bytes | None] = cpu.module().signature if cpu.is_built() else lambda *_: None
# `coarse_signature(call, lengths, *values)` is the same for all calls whose lengths round up to the same powers of two.
# `lengths` has a byte for each field, whose bits mark the dimensions that are lengths, or an integer that is one. Of
# the layout it encodes only which strides are 0.
coarse_signature: Callable[..., bytes | None] = cpu.module().coarse_signature if cpu.is_built() else lambda *_: None


class SignatureCache(dict[bytes | None, _Value]):
    """A dict that never holds more than `CAPACITY` entries. Read it with `get`."""

    def __init__(self) -> None:
        _caches.append(self)  # type: ignore[arg-type]

    def keep(self, key: bytes | None, value: _Value) -> None:
        """Store `value`, unless the call had no signature."""
        if key is not None:
            # Clearing a full cache, unlike LRU eviction, needs no lock and no bookkeeping on a hit. The price is that
            # the signatures still in use must be worked out again.
            if len(self) >= CAPACITY:
                self.clear()
            self[key] = value


def clear_caches() -> None:
    """Empty every `SignatureCache` in the process."""
    for cache in _caches:
        cache.clear()
