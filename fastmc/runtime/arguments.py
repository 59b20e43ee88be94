"""Checks and conversions for the arguments of the ops and modules.

Every error message names the op and the argument, and says what was expected.
"""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastmc import private, tracing
from fastmc.backends.calls import Autocast

_AUTOCAST_FLOATS = (torch.float32, torch.bfloat16, torch.float16)  # autocast leaves float64 alone
_FLOATS = (*_AUTOCAST_FLOATS, torch.float64)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_MAX_WINDOW_SIDE = 2**40  # longer than any sequence, but far from overflowing an int64 index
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
    """Return `value` as a float, given anything that torch accepts for one.

    That is a Python or NumPy number, or a 0-d tensor that needs no gradient. `expected` completes the error message.
    """
    if isinstance(value, Tensor):
        if value.dim() > 0 or value.requires_grad:
            found = "requires a gradient" if value.requires_grad else f"has shape {tuple(value.shape)}"
            raise TypeError(f"{op}: {name} is a tensor that {found}, but must be {expected}")
    elif not isinstance(value, (int, float, torch.SymFloat, torch.SymInt, numbers.Real)):
        raise TypeError(f"{op}: {name} is a {type(value).__name__}, but must be {expected}")
    if isinstance(value, (Tensor, torch.SymFloat, torch.SymInt)) and tracing.exporter():
        # The value may depend on a sequence length, and a Python number would become a constant in the graph.
        return value  # type: ignore[return-value]
    return float(value)


def check_probability(op: str, name: str, value: Any) -> float:
    probability = as_number(op, name, value, "a number from 0 to 1")
    if not 0 <= probability <= 1:
        raise ValueError(f"{op}: {name} is {value}, but must be from 0 to 1")
    return probability


def check_integer(op: str, name: str, value: Any, minimum: int) -> int:
    """Return `value` as an int of at least `minimum`. It may be a Python or NumPy integer, or a 0-d integer tensor."""
    is_tensor = isinstance(value, Tensor) and value.dim() == 0 and value.dtype in _INTEGERS
    if not is_tensor and not isinstance(value, (int, torch.SymInt, numbers.Integral)):
        raise TypeError(f"{op}: {name} is a {type(value).__name__}, but must be an integer")
    if is_tensor and tracing.exporter() == "jit":
        # `torch.jit.trace` passes sizes as tensors, and a Python number would become a constant in the graph.
        return value  # type: ignore[no-any-return]
    number: int = value.item() if is_tensor else value if isinstance(value, torch.SymInt) else int(value)  # type: ignore[assignment]
    if tracing.is_always(number < minimum):
        raise ValueError(f"{op}: {name} is {value}, but must be at least {minimum}")
    return number


def check_positive(op: str, name: str, value: Any) -> int:
    return check_integer(op, name, value, 1)


def check_window(op: str, window_size: Any) -> tuple[int, int]:
    """Return how far a query sees to its left and to its right. A side of -1 has no limit."""
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(f"{op}: window_size is {window_size!r}, but must be a pair (left, right), with -1 for no limit")
    left, right = (check_integer(op, f"window_size[{i}]", window_size[i], -1) for i in range(2))
    return min(left, _MAX_WINDOW_SIDE), min(right, _MAX_WINDOW_SIDE)


class Arguments:
    """Checks a call's tensors against its first one, which sets the call's device and dtype.

    Each method takes the argument's name, for the error message, and most return the argument in the form that the
    backends need. A `why` parameter ends the message about a wrong shape.

    Every cast, view or copy goes through `convert`, which records it. A plan can then repeat the conversions on a later
    call's tensors without repeating the checks.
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
        # Each entry is an argument's name, its value, the function that converted it, and the result.
        self.conversions: list[tuple[str, Any, Conversion, Tensor]] = []

    def convert(self, name: str, x: Tensor | None, function: Conversion) -> Tensor:
        """Return `function(x)` and record the conversion. A plan caches `function`, so it must capture no tensor."""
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
        """Return `x` in the call's dtype. It is cast under autocast, and must otherwise have that dtype already."""
        self.tensor(name, x)
        if x.dtype == self.dtype:
            return x
        if self.autocast is not None and x.dtype in _AUTOCAST_FLOATS:
            return self._cast(name, x, self.dtype)
        raise TypeError(f"{self.op}: {name} has dtype {x.dtype}, but {self._name} needs {self.dtype}")

    def data_or_float32(self, name: str, x: Tensor) -> Tensor:
        """Like `data`, but leave a float32 tensor as it is under autocast, for kernels that can read it directly.

        The call's `autocast` field must then be set to `autocast_name`, since the tensors no longer show its dtype.
        """
        return self.data(name, x) if self.autocast is None else self.mixed(name, x)

    @property
    def autocast_name(self) -> Autocast:
        return "float16" if self.autocast == torch.float16 else "bfloat16" if self.autocast == torch.bfloat16 else "off"

    def sequence(self, name: str, x: Tensor, layout: str, *, cast: bool = True) -> Tensor:
        """Check a 3-D tensor whose width is at least 1, with `data`, or with `data_or_float32` if `cast` is off."""
        x = self.data(name, x) if cast else self.data_or_float32(name, x)
        if len(shape := x.shape) != 3 or shape[2] == 0:
            raise ValueError(f"{self.op}: {name} has shape {tuple(shape)}, but must be {layout}, at least 1 wide")
        return x

    def mixed(self, name: str, x: Tensor) -> Tensor:
        """Return `x` in the call's dtype, or in float32 if the call is in half precision.

        This is for weights, gates and initial states, which autocast should not round to half precision.
        """
        self.tensor(name, x)
        if x.dtype == self.dtype or (x.dtype == torch.float32 and self.dtype != torch.float64):
            return x
        if self.autocast is not None and x.dtype in _AUTOCAST_FLOATS:
            return self._cast(name, x, torch.float32)
        expected = f"{self.dtype} or torch.float32" if self.dtype.itemsize == 2 else self.dtype
        raise TypeError(f"{self.op}: {name} has dtype {x.dtype}, but {self._name} needs {expected}")

    def optional(self, name: str, x: Tensor | None, shape: tuple[int, ...], why: str) -> Tensor | None:
        """Like `required`, but accept None too."""
        return None if x is None else self.required(name, x, shape, why)

    def required(self, name: str, x: Tensor, shape: tuple[int, ...], why: str) -> Tensor:
        """Check the dtype of `x` with `mixed`, and check its shape."""
        return self.shaped(name, self.mixed(name, x), shape, why)

    def shaped(self, name: str, x: Tensor, shape: tuple[int, ...], why: str) -> Tensor:
        if x.shape != shape:
            raise self.wrong_shape(name, x, shape, why)
        return x

    def wrong_shape(self, name: str, x: Tensor, expected: object, why: str) -> ValueError:
        first = f"{self._name} {tuple(self._first.shape)}"
        return ValueError(f"{self.op}: {name} has shape {tuple(x.shape)}, but {first} needs {expected}: {why}")

    def padding(self, name: str, mask: Tensor | None, batch: int, length: int, *, move: bool = True) -> Tensor | None:
        """Return a padding mask as bool [B,T] or as int64 lengths [B].

        Lengths on the CPU are copied to the call's device, unless `move` is off.
        """
        if mask is None:
            return None
        # Lengths may be on the CPU while the input is on a GPU, as they are for `pack_padded_sequence`.
        if self._first.is_cpu or not (isinstance(mask, Tensor) and mask.is_cpu and mask.dim() == 1):
            self.tensor(name, mask)
        elif move:
            device = self.device
            mask = self.convert(name, mask, lambda mask: copy_lengths_to(mask, device))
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
        """Return a flag for each position as bool [B,T]. Unlike `padding`, this does not accept lengths."""
        if x is None:
            return None
        self.tensor(name, x)
        if x.dtype != torch.bool and x.dtype not in _INTEGERS:
            raise TypeError(f"{self.op}: {name} has dtype {x.dtype}, but must be bool or integer: pass `{name} != 0`")
        self.shaped(name, x, (batch, length), "a flag for each sample and step, whatever batch_first is")
        return x if x.dtype == torch.bool else self._cast(name, x, torch.bool)

    def offsets(self, name: str, x: Tensor) -> Tensor:
        """Check the offsets at which each sample starts and the last one ends: int32 or int64 [B+1]."""
        self.tensor(name, x)
        if x.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{self.op}: {name} has dtype {x.dtype}, but must be int32 or int64")
        if x.dim() != 1 or x.shape[0] == 0:
            raise self.wrong_shape(name, x, "[B+1]", "0, and then the running total of the samples' lengths")
        return x

    def seed(self, dropout_p: float) -> Tensor | None:
        """Draw the seed of the call's dropout mask from torch's generator, or return None if there is no dropout.

        The draw is recorded as a conversion, so that a plan draws a new seed for each call.
        """
        device = self.device
        return self.convert("seed", None, lambda _: torch.randint(2**31, (2,), device=device)) if dropout_p else None

    def rows(self, name: str, x: Tensor) -> Tensor:
        """Check the rows [R,I] of a PackedSequence with `data`."""
        x = self.data(name, x)
        if x.dim() != 2 or x.shape[1] == 0:
            raise ValueError(
                f"{self.op}: {name} has packed data of shape {tuple(x.shape)}, but needs [rows,I], at least 1 wide"
            )
        return x

    def _not_a_tensor(self, name: str, x: object) -> TypeError:
        return TypeError(f"{self.op}: {name} is a {type(x).__name__}, but must be a tensor")


def copy_lengths_to(lengths: Tensor, device: torch.device) -> Tensor:
    """Copy lengths to a GPU without waiting for it.

    The caller's tensor may be pinned, and may change after the call. A clone is in pageable memory, which the copy has
    finished reading by the time it returns.
    """
    return lengths.clone().to(device, non_blocking=True)
