"""Checks and conversions for the arguments of one call."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastmc import private, tracing
from fastmc.backends.calls import Autocast

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_BEYOND_ANY_LENGTH = 2**40
Conversion = Callable[[Any], Tensor]


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype of the enclosing autocast region, if there is one for the device of `x`."""
    kind = "cpu" if x.is_cpu else "cuda" if x.is_cuda else x.device.type
    if kind == "cpu" and not private.may_autocast():
        return None
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None


def check_choice(op: str, name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{op}: {name} is {value!r}, but must be one of {tuple(choices)}")


def as_number(op: str, name: str, value: Any, expected: str) -> float:
    """Whatever torch takes for a float: a Python or NumPy number, or a 0-d tensor that needs no gradient."""
    if isinstance(value, Tensor):
        if value.dim() > 0 or value.requires_grad:
            found = "requires a gradient" if value.requires_grad else f"has shape {tuple(value.shape)}"
            raise TypeError(f"{op}: {name} is a tensor that {found}, but must be {expected}")
    elif not isinstance(value, (int, float, torch.SymFloat, torch.SymInt, numbers.Real)):
        raise TypeError(f"{op}: {name} is a {type(value).__name__}, but must be {expected}")
    if isinstance(value, (Tensor, torch.SymFloat, torch.SymInt)) and tracing.exporter():
        return value  # type: ignore[return-value]  # it may follow from a length, and a number would be a constant
    return float(value)


def check_probability(op: str, name: str, value: Any) -> float:
    probability = as_number(op, name, value, "a number from 0 to 1")
    if not 0 <= probability <= 1:
        raise ValueError(f"{op}: {name} is {value}, but must be from 0 to 1")
    return probability


def check_integer(op: str, name: str, value: Any, least: int) -> int:
    """Whatever torch takes for a size: a Python or NumPy integer, or a 0-d integer tensor."""
    is_tensor = isinstance(value, Tensor) and value.dim() == 0 and value.dtype in _INTEGERS
    if not is_tensor and not isinstance(value, (int, torch.SymInt, numbers.Integral)):
        raise TypeError(f"{op}: {name} is a {type(value).__name__}, but must be an integer")
    if is_tensor and tracing.exporter() == "jit":
        return value  # type: ignore[no-any-return]  # a traced size is a tensor, and a number would be a constant
    number: int = value.item() if is_tensor else value if isinstance(value, torch.SymInt) else int(value)  # type: ignore[assignment]
    if tracing.is_always(number < least):
        raise ValueError(f"{op}: {name} is {value}, but must be at least {least}")
    return number


def check_positive(op: str, name: str, value: Any) -> int:
    return check_integer(op, name, value, 1)


def check_window(op: str, window_size: Any) -> tuple[int, int]:
    """How far a query sees to its left and to its right, or -1 for no limit."""
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(f"{op}: window_size is {window_size!r}, but must be a pair (left, right), with -1 for no limit")
    left, right = (check_integer(op, f"window_size[{i}]", window_size[i], -1) for i in range(2))
    return min(left, _BEYOND_ANY_LENGTH), min(right, _BEYOND_ANY_LENGTH)


class Arguments:
    """Checks a call's tensors against its first one, which sets the device and dtype.

    It also notes each conversion under the argument's name, so that a plan can repeat the conversions without
    the checks.
    """

    __slots__ = ("_first", "_name", "autocast", "conversions", "device", "dtype", "op")

    def __init__(self, op: str, name: str, first: Tensor) -> None:
        self.op, self._name, self._first = op, name, first
        if not isinstance(first, Tensor):
            raise self._not_a_tensor(name, first)
        self.device, self.dtype = first.device, first.dtype
        if self.dtype not in _FLOATS:
            raise TypeError(f"{op}: {name} has dtype {self.dtype}, but must be float32, float16, bfloat16 or float64")
        self.autocast = None if self.dtype == torch.float64 else autocast_dtype(first)
        if self.autocast is not None:
            self.dtype = self.autocast
        self.conversions: list[tuple[str, Any, Conversion, Tensor]] = []  # name, value, function, its result

    def convert(self, name: str, x: Tensor | None, function: Conversion) -> Tensor:
        """`function(x)`. A plan keeps the function, so it must not hold on to any tensor."""
        result = function(x)
        self.conversions.append((name, x, function, result))
        return result

    def _cast(self, name: str, x: Tensor, dtype: torch.dtype) -> Tensor:
        return self.convert(name, x, lambda x: x.to(dtype=dtype))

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
        if self.autocast is not None and x.dtype in _FLOATS[:3]:
            return self._cast(name, x, self.dtype)
        raise TypeError(f"{self.op}: {name} has dtype {x.dtype}, but {self._name} needs {self.dtype}")

    def uncast(self, name: str, x: Tensor) -> Tensor:
        """`data`, except that float32 stays as it is under autocast. The call must then have `autocast_name`."""
        return self.data(name, x) if self.autocast is None else self.mixed(name, x)

    @property
    def autocast_name(self) -> Autocast:
        return "float16" if self.autocast == torch.float16 else "bfloat16" if self.autocast == torch.bfloat16 else "off"

    def sequence(self, name: str, x: Tensor, layout: str, *, cast: bool = True) -> Tensor:
        """`data`, or without `cast` `uncast`, of three dimensions, the last of them a width."""
        x = self.data(name, x) if cast else self.uncast(name, x)
        if len(shape := x.shape) != 3 or shape[2] == 0:
            raise ValueError(f"{self.op}: {name} has shape {tuple(shape)}, but must be {layout}, at least 1 wide")
        return x

    def mixed(self, name: str, x: Tensor) -> Tensor:
        """`x` in the call's dtype or, beside half inputs, in float32. Autocast does not narrow it."""
        self.tensor(name, x)
        if x.dtype == self.dtype or (x.dtype == torch.float32 and self.dtype != torch.float64):
            return x
        if self.autocast is not None and x.dtype in _FLOATS[:3]:
            return self._cast(name, x, torch.float32)
        expected = f"{self.dtype} or torch.float32" if self.dtype.itemsize == 2 else self.dtype
        raise TypeError(f"{self.op}: {name} has dtype {x.dtype}, but {self._name} needs {expected}")

    def optional(self, name: str, x: Tensor | None, shape: tuple[int, ...], why: str) -> Tensor | None:
        return None if x is None else self.required(name, x, shape, why)

    def required(self, name: str, x: Tensor, shape: tuple[int, ...], why: str) -> Tensor:
        """A `mixed` tensor of a known shape."""
        return self.shaped(name, self.mixed(name, x), shape, why)

    def shaped(self, name: str, x: Tensor, shape: tuple[int, ...], why: str) -> Tensor:
        if x.shape != shape:
            raise self.wrong_shape(name, x, shape, why)
        return x

    def wrong_shape(self, name: str, x: Tensor, expected: object, why: str) -> ValueError:
        first = f"{self._name} {tuple(self._first.shape)}"
        return ValueError(f"{self.op}: {name} has shape {tuple(x.shape)}, but {first} needs {expected}: {why}")

    def padding(self, name: str, mask: Tensor | None, batch: int, length: int, *, move: bool = True) -> Tensor | None:
        """A padding mask as bool [B,T] or int64 lengths [B]. Without `move`, lengths on the CPU stay there."""
        if mask is None:
            return None
        # Packing has taught people to keep lengths on the CPU.
        if self._first.is_cpu or not (isinstance(mask, Tensor) and mask.is_cpu and mask.dim() == 1):
            self.tensor(name, mask)
        elif move:
            device = self.device
            mask = self.convert(name, mask, lambda mask: _sent(mask, device))
        dtype = mask.dtype
        if dtype != torch.bool and dtype not in _INTEGERS:
            raise TypeError(
                f"{self.op}: {name} has dtype {dtype}, but must be bool or integer, since a float 0 could mean "
                "keep or drop: pass `mask != 0` for a 0/1 mask, or `mask == 0` for an additive one"
            )
        shape = mask.shape
        if len(shape) == 2 and shape[0] == batch and shape[1] == length:
            return mask if dtype == torch.bool else self._cast(name, mask, torch.bool)
        if len(shape) == 1 and shape[0] == batch and dtype != torch.bool:
            return mask if dtype == torch.int64 else self._cast(name, mask, torch.int64)
        raise self.wrong_shape(name, mask, f"{(batch, length)} or {(batch,)}", "a flag per position or integer lengths")

    def flags(self, name: str, x: Tensor | None, batch: int, length: int) -> Tensor | None:
        """A flag for each position, as bool [B,T]."""
        if x is None:
            return None
        self.tensor(name, x)
        if x.dtype != torch.bool and x.dtype not in _INTEGERS:
            raise TypeError(f"{self.op}: {name} has dtype {x.dtype}, but must be bool or integer: pass `{name} != 0`")
        self.shaped(name, x, (batch, length), "a flag for each sample and step, whatever batch_first is")
        return x if x.dtype == torch.bool else self._cast(name, x, torch.bool)

    def offsets(self, name: str, x: Tensor) -> Tensor:
        """Where each sample starts and the last one ends, as int32 or int64 [B+1]."""
        self.tensor(name, x)
        if x.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{self.op}: {name} has dtype {x.dtype}, but must be int32 or int64")
        if x.dim() != 1 or x.shape[0] == 0:
            raise self.wrong_shape(name, x, "[B+1]", "0, and then the running total of the samples' lengths")
        return x

    def seed(self, dropout_p: float) -> Tensor | None:
        """What a call's dropout mask is computed from, drawn afresh for each call."""
        device = self.device
        return self.convert("seed", None, lambda _: torch.randint(2**31, (2,), device=device)) if dropout_p else None

    def rows(self, name: str, x: Tensor) -> Tensor:
        """`data` that is the rows of a PackedSequence."""
        x = self.data(name, x)
        if x.dim() != 2 or x.shape[1] == 0:
            raise ValueError(
                f"{self.op}: {name} has packed data of shape {tuple(x.shape)}, but needs [rows,I], at least 1 wide"
            )
        return x

    def _not_a_tensor(self, name: str, x: object) -> TypeError:
        return TypeError(f"{self.op}: {name} is a {type(x).__name__}, but must be a tensor")


def _sent(lengths: Tensor, device: torch.device) -> Tensor:
    """Lengths copied to a GPU with no wait. The clone is unpinned, so the copy has read it when this returns."""
    return lengths.clone().to(device, non_blocking=True)
