"""What recording a cell needs on a GPU, where it must launch no kernel."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastmc.cells import named


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def empty(self, device: Any) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


def stand_in(traits: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return uninitialised tensors like the results of the operator that has these `recording.Traits`."""
    if traits.is_view or torch.Tag.inplace_view in traits.operator.tags:
        return traits.operator(*args, **kwargs)
    options = tuple((name, "meta" if name == "device" else _described(x)) for name, x in kwargs.items())
    layouts = _result_layouts(traits.operator, _described(args), options)
    if traits.writes:
        return args[0]
    tensors = [y for x in args for y in (x if isinstance(x, (list, tuple)) else [x]) if isinstance(y, Tensor)]
    device = kwargs.get("device") or next((x.device for x in tensors if not x.is_cpu), "cpu")
    return layouts.empty(device) if isinstance(layouts, _Layout) else [x.empty(device) for x in layouts]


def _described(x: Any) -> Any:
    """A number goes with its type, since 1, 1.0 and True are equal as keys but give results of different dtypes."""
    if isinstance(x, Tensor):
        return _Layout(tuple(x.shape), x.stride(), x.dtype)
    return (list, *map(_described, x)) if isinstance(x, (list, tuple)) else (type(x), x)


def _on_meta(x: Any) -> Any:
    if isinstance(x, _Layout):
        return x.empty("meta")
    return [_on_meta(y) for y in x[1:]] if x[0] is list else x[1]


@functools.lru_cache(maxsize=4096)
def _result_layouts(operator: Any, args: Any, options: Any) -> Any:
    """Many meta kernels are written in Python, and are too slow to run on every call."""
    results = operator(*_on_meta(args), **{name: x if name == "device" else _on_meta(x) for name, x in options})
    return _described(results) if isinstance(results, Tensor) else tuple(map(_described, results))


def _step(cell: str, x: Tensor, u: Tensor, state: Tensor, *biases: Tensor | None) -> tuple[Tensor, ...]:
    """`state` is an LSTM's c or a GRU's h. The last result stands for the workspace of torch's backward pass."""
    x, u = (y if bias is None else y + bias for y, bias in zip((x, u), (*biases, None, None), strict=False))
    return *named(cell).step(x, u, [state, state], x), x.clone()


# On a GPU, torch's own cells call these operators after their products.
FUSED_CELLS: dict[str, Callable[..., Any]] = {
    "_thnn_fused_lstm_cell": functools.partial(_step, "lstm"),
    "_thnn_fused_gru_cell": functools.partial(_step, "gru"),
}
