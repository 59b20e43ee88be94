"""Torch's norms, softmaxes and other operators across features. Each takes the symbols and the operator's arguments."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from fastmc.cells.traced.graph import Graph, Slice, Unfusable
from fastmc.cells.traced.symbols import Symbols

# The functions in this part take the graph, a row, and the size of its groups of adjacent columns.


def _sum(graph: Graph, x: Slice, size: int) -> Slice:
    return graph.reduce("sum", x, size)


def _mean(graph: Graph, x: Slice, size: int) -> Slice:
    return graph.apply("divide", _sum(graph, x, size), size)


def _extreme(sign: int, graph: Graph, x: Slice, size: int) -> Slice:
    """The largest entry for a sign of 1, and the smallest for -1."""
    return graph.apply("multiply", graph.reduce("max", graph.apply("multiply", x, sign), size), sign)


def _centred(graph: Graph, x: Slice, size: int) -> Slice:
    return graph.apply("subtract", x, graph.repeat(_mean(graph, x, size), size))


def _variance(correction: float | None, graph: Graph, x: Slice, size: int) -> Slice:
    centred, count = _centred(graph, x, size), max(size - (1 if correction is None else correction), 0)
    return graph.apply("divide", _sum(graph, graph.apply("multiply", centred, centred), size), count)


def _root(graph: Graph, squares: Slice) -> Slice:
    """A square root whose gradient at 0 is 0, as in torch's norms."""
    do, is_zero = graph.apply, graph.apply("equal", squares, 0)
    return do("where", is_zero, 0, do("sqrt", do("where", is_zero, 1, squares)))


def _norm(order: float, graph: Graph, x: Slice, size: int) -> Slice:
    if order == 2:
        return _root(graph, _sum(graph, graph.apply("multiply", x, x), size))
    if order not in (1, math.inf):
        raise Unfusable(f"it takes a norm of order {order}")
    return graph.reduce("sum" if order == 1 else "max", graph.apply("abs", x), size)


def _standardised(eps: float, graph: Graph, x: Slice, size: int) -> Slice:
    mean = _mean(graph, x, size)
    scale = graph.add("inverse_std", mean.width, [x, mean], (size, eps))
    return graph.add("standardise", x.width, [x, mean, scale], size)


def _shift(graph: Graph, x: Slice, size: int) -> Slice:
    """What to subtract before `exp`. It cancels in the result, so it needs no gradient."""
    largest = graph.apply("detach", graph.reduce("max", x, size))
    return graph.apply("where", graph.apply("equal", graph.apply("abs", largest), math.inf), 0, largest)


def _shifted(graph: Graph, x: Slice, size: int) -> Slice:
    return graph.apply("subtract", x, graph.repeat(_shift(graph, x, size), size))


def _log_total(graph: Graph, x: Slice, size: int) -> Slice:
    return graph.apply("log", _sum(graph, graph.apply("exp", _shifted(graph, x, size)), size))


def _softmax(graph: Graph, x: Slice, size: int) -> Slice:
    weights = graph.apply("exp", _shifted(graph, x, size))
    return graph.apply("divide", weights, graph.repeat(_sum(graph, weights, size), size))


def _log_softmax(graph: Graph, x: Slice, size: int) -> Slice:
    return graph.apply("subtract", _shifted(graph, x, size), graph.repeat(_log_total(graph, x, size), size))


def _logsumexp(graph: Graph, x: Slice, size: int) -> Slice:
    return graph.apply("add", _log_total(graph, x, size), _shift(graph, x, size))


def _cumulative_sum(graph: Graph, x: Slice, size: int) -> Slice:
    """Each round adds the entry twice as far back, as a parallel prefix sum does."""
    for distance in (2**exponent for exponent in range((size - 1).bit_length())):
        zeros, groups = graph.constant(0, distance), range(0, x.width, size)
        x = graph.apply(
            "add", x, graph.join([y for first in groups for y in (zeros, graph.cut(x, first, size - distance))])
        )
    return x


# The rest takes symbolic tensors.

_OnRows = Callable[[Graph, Slice, int], Slice]


def _across(function: _OnRows, symbols: Symbols, x: Tensor, dims: Any = None, keepdim: bool = True) -> Tensor:
    dims = [dims] if isinstance(dims, int) else list(dims or range(x.dim()))
    result = symbols.along(partial(function, symbols.graph), x, dims)
    return result if keepdim else result.squeeze(dims)


def _reduction(function: _OnRows) -> Callable[..., Tensor]:
    def reduce(symbols: Symbols, x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
        return _across(function, symbols, x, dim if isinstance(dim, (int, list)) else None, keepdim)

    return reduce


def _first_extreme(sign: int, symbols: Symbols, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """Along a dimension, `max` and `min` give the whole gradient to the first of several equal entries."""

    def first(graph: Graph, row: Slice, size: int) -> Slice:
        do, best = graph.apply, graph.apply("detach", _extreme(sign, graph, row, size))
        rank = graph.add("vector", row.width, (), symbols.operand("countdown", row.width))
        ranks = do("multiply", do("equal", row, graph.repeat(best, size)), rank)
        is_first = do("equal", rank, graph.repeat(graph.reduce("max", ranks, size), size))
        return do("where", do("equal", best, best), _sum(graph, do("where", is_first, row, 0), size), best)

    return _across(partial(_extreme, sign) if dim is None else first, symbols, x, dim, keepdim)


def _affine(symbols: Symbols, x: Tensor, weight: Any, bias: Any, shape: Sequence[int] | None = None) -> Tensor:
    for operation, factor in ("multiply", weight), ("add", bias):
        if factor is not None:
            ids = symbols.ids(factor)
            x = symbols.apply(partial(symbols.graph.apply, operation), x, ids if shape is None else ids.reshape(shape))
    return x


def _by_channel(x: Tensor) -> tuple[int, ...]:
    return -1, *[1] * (x.dim() - 2)


def _layer_norm(symbols: Symbols, x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> Tensor:
    return _affine(symbols, _across(partial(_standardised, eps), symbols, x, range(-len(shape), 0)), weight, bias)


def _group_norm(symbols: Symbols, x: Tensor, weight: Any, bias: Any, batch: int, *rest: Any) -> Tensor:
    *_, groups, eps = rest
    standardised = _across(partial(_standardised, eps), symbols, x.reshape(batch, groups, -1), 2)
    return _affine(symbols, standardised.reshape(x.shape), weight, bias, _by_channel(x))


def _batch_norm(symbols: Symbols, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Tensor:
    """This is in evaluation mode, since the recorder refuses any other."""
    do, statistics = symbols.graph.apply, [symbols.ids(y).reshape(_by_channel(x)) for y in (mean, variance)]
    x = symbols.apply(
        lambda x, m, v: do("divide", do("subtract", x, m), do("sqrt", do("add", v, rest[-1]))), x, *statistics
    )
    return _affine(symbols, x, weight, bias, _by_channel(x))


def _glu(symbols: Symbols, x: Tensor, dim: int) -> Tensor:
    do = symbols.graph.apply
    return symbols.apply(lambda a, b: do("multiply", a, do("sigmoid", b)), *x.chunk(2, dim))


def _var(symbols: Symbols, x: Tensor, dim: Any, correction: float | None, keepdim: bool) -> Tensor:
    return _across(partial(_variance, correction), symbols, x, dim, keepdim)


def _std(symbols: Symbols, *args: Any) -> Tensor:
    return symbols.apply(partial(_root, symbols.graph), _var(symbols, *args))


def _beside_mean(spread: Callable[..., Tensor], symbols: Symbols, x: Tensor, dim: Any, *rest: Any) -> list[Tensor]:
    return [spread(symbols, x, dim, *rest), _across(_mean, symbols, x, dim, rest[-1])]


def _vector_norm(
    symbols: Symbols, x: Tensor, order: Any = 2, dim: Any = None, keepdim: bool = False, *_: Any
) -> Tensor:
    return _across(partial(_norm, 2 if order is None else order), symbols, x, dim, keepdim)


REDUCTIONS: dict[str, Callable[..., Tensor | list[Tensor]]] = {
    "sum": _reduction(_sum),
    "mean": _reduction(_mean),
    "amax": _reduction(partial(_extreme, 1)),
    "amin": _reduction(partial(_extreme, -1)),
    "logsumexp": _reduction(_logsumexp),
    "max": partial(_first_extreme, 1),
    "min": partial(_first_extreme, -1),
    "var": _var,
    "std": _std,
    "var_mean": partial(_beside_mean, _var),
    "std_mean": partial(_beside_mean, _std),
    "linalg_vector_norm": _vector_norm,
    "norm": _vector_norm,
    "_softmax": lambda symbols, x, dim, _: _across(_softmax, symbols, x, dim),
    "_log_softmax": lambda symbols, x, dim, _: _across(_log_softmax, symbols, x, dim),
    "cumsum": lambda symbols, x, dim, _: _across(_cumulative_sum, symbols, x, dim),
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "native_batch_norm": _batch_norm,
    "glu": _glu,
}
