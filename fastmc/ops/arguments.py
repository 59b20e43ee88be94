"""Checks and autocast for the arguments of one call."""

from collections.abc import Sequence

import torch
from torch import Tensor

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype of the enclosing autocast region, if there is one for the device of `x`."""
    kind = "cpu" if x.is_cpu else x.device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None


def check_choice(op: str, name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{op}: {name} is {value!r}, but must be one of {tuple(choices)}")


def check_probability(op: str, name: str, value: float) -> None:
    if not isinstance(value, (int, float)):
        raise TypeError(f"{op}: {name} is a {type(value).__name__}, but must be a number from 0 to 1")
    if not 0 <= value <= 1:
        raise ValueError(f"{op}: {name} is {value}, but must be from 0 to 1")


def check_positive(op: str, name: str, value: int) -> None:
    if not isinstance(value, int):
        raise TypeError(f"{op}: {name} is a {type(value).__name__}, but must be an integer")
    if value < 1:
        raise ValueError(f"{op}: {name} is {value}, but must be at least 1")


class Arguments:
    """Checks a call's tensors against its first one, which sets the device and dtype."""

    __slots__ = ("_autocast", "_first", "_name", "device", "dtype", "op")

    def __init__(self, op: str, name: str, first: Tensor) -> None:
        self.op, self._name, self._first = op, name, first
        if not isinstance(first, Tensor):
            raise self._not_a_tensor(name, first)
        self.device, self.dtype = first.device, first.dtype
        if self.dtype not in _FLOATS:
            raise TypeError(f"{op}: {name} has dtype {self.dtype}, but must be float32, float16, bfloat16 or float64")
        self._autocast = None if self.dtype == torch.float64 else autocast_dtype(first)
        if self._autocast is not None:
            self.dtype = self._autocast

    def tensor(self, name: str, x: Tensor) -> None:
        """Check that `x` is an ordinary tensor on the call's device."""
        if not isinstance(x, Tensor):
            raise self._not_a_tensor(name, x)
        if x.is_nested or x.layout != torch.strided:
            raise TypeError(f"{self.op}: {name} is nested or sparse, but must be dense: pad it and pass a mask")
        if x is not self._first and x.device != self.device:
            raise ValueError(f"{self.op}: {name} is on {x.device}, but {self._name} is on {self.device}")

    def data(self, name: str, x: Tensor) -> Tensor:
        """`x` in the call's dtype."""
        self.tensor(name, x)
        if x.dtype == self.dtype:
            return x
        if self._autocast is not None and x.dtype in _FLOATS[:3]:
            return x.to(self.dtype)
        raise TypeError(f"{self.op}: {name} has dtype {x.dtype}, but {self._name} needs {self.dtype}")

    def sequence(self, name: str, x: Tensor, layout: str) -> Tensor:
        """`data` of three dimensions, the last of them a width."""
        x = self.data(name, x)
        if len(shape := x.shape) != 3 or shape[2] == 0:
            raise ValueError(f"{self.op}: {name} has shape {tuple(shape)}, but must be {layout}, at least 1 wide")
        return x

    def wide(self, name: str, x: Tensor) -> Tensor:
        """`x` in the call's dtype or, beside half inputs, in float32. Autocast does not narrow it."""
        self.tensor(name, x)
        if x.dtype == self.dtype or (x.dtype == torch.float32 and self.dtype != torch.float64):
            return x
        if self._autocast is not None and x.dtype in _FLOATS[:3]:
            return x.float()
        expected = f"{self.dtype} or torch.float32" if self.dtype.itemsize == 2 else self.dtype
        raise TypeError(f"{self.op}: {name} has dtype {x.dtype}, but {self._name} needs {expected}")

    def optional(self, name: str, x: Tensor | None, shape: tuple[int, ...], why: str) -> Tensor | None:
        return None if x is None else self.required(name, x, shape, why)

    def required(self, name: str, x: Tensor, shape: tuple[int, ...], why: str) -> Tensor:
        """A `wide` tensor of a known shape."""
        return self.shaped(name, self.wide(name, x), shape, why)

    def shaped(self, name: str, x: Tensor, shape: tuple[int, ...], why: str) -> Tensor:
        if x.shape != shape:
            raise self.wrong_shape(name, x, shape, why)
        return x

    def wrong_shape(self, name: str, x: Tensor, expected: object, why: str) -> ValueError:
        first = f"{self._name} {tuple(self._first.shape)}"
        return ValueError(f"{self.op}: {name} has shape {tuple(x.shape)}, but {first} needs {expected}: {why}")

    def padding(self, name: str, mask: Tensor | None, batch: int, length: int) -> Tensor | None:
        """A padding mask as bool [B,T] or int64 lengths [B]."""
        if mask is None:
            return None
        if not self._first.is_cpu and isinstance(mask, Tensor) and mask.is_cpu and mask.dim() == 1:
            mask = mask.to(self.device, non_blocking=True)  # packing has taught people to keep lengths on the CPU
        self.tensor(name, mask)
        dtype = mask.dtype
        if dtype != torch.bool and dtype not in _INTEGERS:
            raise TypeError(
                f"{self.op}: {name} has dtype {dtype}, but must be bool or integer, since a float 0 could mean "
                "keep or drop: pass `mask != 0` for a 0/1 mask, or `mask == 0` for an additive one"
            )
        shape = mask.shape
        if len(shape) == 2 and shape[0] == batch and shape[1] == length:
            return mask if dtype == torch.bool else mask != 0
        if len(shape) == 1 and shape[0] == batch and dtype != torch.bool:
            return mask if dtype == torch.int64 else mask.long()
        raise self.wrong_shape(name, mask, f"{(batch, length)} or {(batch,)}", "a flag per position or integer lengths")

    def _not_a_tensor(self, name: str, x: object) -> TypeError:
        return TypeError(f"{self.op}: {name} is a {type(x).__name__}, but must be a tensor")
