"""Shape checks that do not raise, for modules and arguments that might hold anything."""

from typing import Any

from torch import Tensor


def shape_at(module: Any, path: str) -> tuple[int, ...]:
    """The shape of the tensor at a dotted `path`, or () if there is none."""
    for name in path.split("."):
        module = getattr(module, name, None)
    return tuple(module.shape) if isinstance(module, Tensor) else ()


def has_shape(x: Any, *shape: int | None) -> bool:
    """Whether `x` is a dense tensor of the given shape, in which None matches any size."""
    if not isinstance(x, Tensor) or x.is_nested or x.is_sparse or x.dim() != len(shape):
        return False
    return all(need is None or have == need for have, need in zip(x.shape, shape, strict=True))
