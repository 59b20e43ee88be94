"""A parameter that holds only its packed form."""

import importlib
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import Any, ClassVar

import torch
from torch import Tensor

from fastmc import private
from fastmc.weights.packing import Part, pack, unpack
from fastmc.weights.rounding import FORMATS, MAX_INT8_COLUMNS, Rounded, rounded_bands

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class FrozenWeight(Tensor):
    """A weight [out_features,in_features] with a shape, a dtype and a device, but with packed strips for its memory.

    Our CPU kernels multiply by it as it is, and so does `F.linear`. Any other operator reads its rounded values from a
    new tensor. It never changes: `load_state_dict` puts another in its place.
    """

    # Functions of torch that can do better than to unpack the weight. A handler returns None if it cannot.
    HANDLERS: ClassVar[dict[Callable[..., Any], Callable[..., Any]]] = {}

    format: str
    parts: tuple[Part, ...]
    _first_row: int  # where a slice of rows starts in `parts`
    _native: object  # the kernels' view of it
    _splits: dict[tuple[int, ...], tuple["FrozenWeight", ...]]

    def __new__(
        cls, format: str, parts: Sequence[Part], shape: Sequence[int], dtype: torch.dtype, first_row: int = 0
    ) -> "FrozenWeight":
        weight = private.parameter_without_memory(cls, shape, dtype)
        weight.format, weight.parts, weight._first_row, weight._splits = format, tuple(parts), first_row, {}
        numbers = list(FORMATS).index(format), _DTYPES.index(dtype)
        weight._native = importlib.import_module("_fastmc_cpu").frozen_view(*numbers, weight.parts, first_row, *shape)
        return weight

    def __init__(self, *_: Any) -> None:
        """`__new__` has done all the work."""

    @classmethod
    def of(cls, weight: Tensor, format: str, name: str, widths: Sequence[int] = ()) -> "FrozenWeight":
        """Round and pack `weight`, which an error calls `name`. `widths` cuts its columns into separate parts."""
        widths = widths or [weight.shape[1]]
        format = "bfloat16" if format == "int8" and max(widths) > MAX_INT8_COLUMNS else format
        blocks = zip(weight.detach().split(list(widths), 1), accumulate(widths, initial=0), strict=False)
        return cls(
            format,
            [pack(rounded_bands(x, format, name), x.shape, FORMATS[format], 0, first) for x, first in blocks],
            weight.shape,
            weight.dtype,
        )

    def with_values(self, weight: Tensor, name: str) -> "FrozenWeight":
        """Freeze `weight` in the same way as this one."""
        return self.of(weight.to("cpu", self.dtype), self.format, name, [part.columns for part in self.parts])

    def thaw(self) -> Tensor:
        """Return the rounded values in a new, ordinary tensor."""
        with private.outside_all_modes():
            last = self.parts[-1]
            whole = torch.empty((last.first_row + last.rows, self.shape[1]), dtype=self.dtype, device="cpu")
            for part in self.parts:
                block = whole.narrow(0, part.first_row, part.rows).narrow(1, part.first_column, part.columns)
                block.copy_(unpack(part, FORMATS[self.format]).as_float())
            return whole if len(whole) == self.shape[0] else whole.narrow(0, self._first_row, self.shape[0]).clone()

    @classmethod
    @private.never_compiled_alone
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (handler := cls.HANDLERS.get(func)) and (result := handler(*args, **kwargs or {})) is not None:
            return result
        with private.without_subclass_functions():
            return func(*args, **kwargs or {})

    @classmethod
    @private.never_compiled_alone
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.copy_.default and args[0] is args[1]:
            return args[0]  # `load_state_dict` does this, once `reload` has replaced the weight.
        if private.writes_an_argument(func) and type((kwargs or {}).get("out", args[0])) is cls:
            raise RuntimeError("a frozen weight cannot be changed in place: use load_state_dict")
        return func(*thawed(args), **thawed(kwargs or {}))

    # These methods of a tensor read its memory, or would unpack it for no need.

    def split(self, split_size: Any, dim: int = 0) -> Any:
        """Attention splits the rows of its one weight into those for the query, the key and the value."""
        if (
            dim != 0
            or not isinstance(split_size, (list, tuple))
            or sum(split_size) != self.shape[0]
            or len(self.parts) > 1
        ):
            return self.thaw().split(split_size, dim)
        if (sizes := tuple(split_size)) not in self._splits:
            self._splits[sizes] = tuple(
                FrozenWeight(self.format, self.parts, (rows, self.shape[1]), self.dtype, first)
                for rows, first in zip(sizes, accumulate(sizes, initial=self._first_row), strict=False)
            )
        return self._splits[sizes]

    @property
    def data(self) -> Tensor:
        return self.thaw()

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is not self:  # `Module.to` assigns each parameter to itself if it has nothing to convert.
            raise RuntimeError("the data of a frozen weight cannot be replaced: use load_state_dict")

    def numpy(self, *, force: bool = False) -> Any:
        return self.thaw().numpy()

    def tolist(self) -> Any:
        return self.thaw().tolist()

    def share_memory_(self) -> "FrozenWeight":
        return self

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"FrozenWeight({self.format}, {self.thaw()})"

    def __deepcopy__(self, memo: Any) -> "FrozenWeight":
        return FrozenWeight(self.format, self.parts, self.shape, self.dtype, self._first_row)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A pickle holds the rounded values and their scales, so it does not depend on the kernels' layout."""
        parts = [(x.first_row, x.first_column, *unpack(x, FORMATS[self.format])) for x in self.parts]
        return restore, (self.format, parts, tuple(self.shape), self.dtype, self._first_row)


def restore(format: str, parts: Sequence[Any], *rest: Any) -> FrozenWeight:
    """Pack a pickled weight again. Saved models refer to this function by name."""
    return FrozenWeight(
        format, [pack([Rounded(*x)], x[0].shape, x[0].dtype, row, column) for row, column, *x in parts], *rest
    )


def reload(module: torch.nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook for `load_state_dict` that freezes a module's new weights. Saved models refer to it by name."""
    for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
        new = state_dict.get(prefix + name)
        if isinstance(old, FrozenWeight) and isinstance(new, Tensor) and new.shape == old.shape:
            state_dict[prefix + name] = old.with_values(new, prefix + name)
            setattr(module, name, state_dict[prefix + name])


def has_frozen(values: Iterable[object]) -> bool:
    """Whether any of `values` is a frozen weight, or is a tuple that holds one."""
    return any(type(x) is FrozenWeight or (type(x) is tuple and has_frozen(x)) for x in values)


def thawed(values: Any) -> Any:
    """Replace each frozen weight in nested containers by its rounded values."""
    return private.tree_map_only(FrozenWeight, FrozenWeight.thaw, values)


def _stack_rows(weights: Sequence[Any], dim: int = 0, **options: Any) -> FrozenWeight | None:
    """`torch.cat` for whole weights, as the episodic memory joins those of its passes."""
    if dim != 0 or options or any(type(x) is not FrozenWeight or x.parts[-1].rows != len(x) for x in weights):
        return None
    if len({(x.format, x.dtype, x.shape[1]) for x in weights}) > 1:
        return None
    starts = list(accumulate(map(len, weights), initial=0))
    parts = [part._replace(first_row=first) for x, first in zip(weights, starts, strict=False) for part in x.parts]
    return FrozenWeight(weights[0].format, parts, (starts[-1], weights[0].shape[1]), weights[0].dtype)


FrozenWeight.HANDLERS[torch.cat] = _stack_rows
# With this answer, `Module.to` replaces a weight that it has converted, instead of assigning to its `data`.
FrozenWeight.HANDLERS[private.can_assign_data] = lambda old, new: old is new
