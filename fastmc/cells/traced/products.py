"""Torch's matrix products, where one side is the samples' rows and the other a weight."""

from collections.abc import Callable
from functools import partial, reduce
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from fastmc.cells.traced.graph import Slice, Unfusable
from fastmc.cells.traced.symbols import Constant, Symbols


def _times_weight(symbols: Symbols, x: Tensor, weight: Constant, head: int | None, transposes: bool) -> Tensor:
    """Multiply `x` [M,K] by the constant, or by its matrix `head`. That is [N,K], or with `transposes` [K,N]."""
    graph, depth = symbols.graph, x.shape[1]
    columns = 1 if len(weight.shape) == 1 else weight.shape[-1 if transposes else -2]
    [row], inner = symbols.rows(x)
    if inner % depth:
        raise Unfusable("it mixes the samples of a batch")

    def product(left: Slice) -> Slice:
        # In a product over `cat([x, h])`, the half that does not depend on the state can be taken for all steps at
        # once.
        runs = groupby(graph.pieces(left), lambda piece: weight.is_frozen or graph.is_recurrent[piece.node])
        terms, first = [], 0
        for part in [graph.join(list(pieces)) for _, pieces in runs]:
            index = symbols.operand("weight", weight.slot, head, transposes, first, part.width)
            terms.append(graph.add("product", columns, [part], index))
            first += part.width
        return reduce(partial(graph.apply, "add"), terms)

    results = [product(graph.cut(row, first, depth)) for first in range(0, row.width, depth)]
    return symbols.of(graph.join(results), (len(x), columns), inner // depth * columns)


def _mm(symbols: Symbols, left: Any, right: Any, head: int | None = None) -> Tensor:
    if isinstance(right, Constant):
        return _times_weight(symbols, left, right, head, True)
    if isinstance(left, Constant):
        return _times_weight(symbols, right.t(), left, head, False).t()
    raise Unfusable("it takes a matrix product of two tensors that both change from step to step")


def _bmm(symbols: Symbols, left: Any, right: Any) -> Tensor:
    if isinstance(left, Tensor) and isinstance(right, Tensor):  # as in an outer product of a key and a value
        terms = symbols.apply(partial(symbols.graph.apply, "multiply"), left.unsqueeze(2), right.mT.unsqueeze(1))
        return symbols.along(partial(symbols.graph.reduce, "sum"), terms, [3]).squeeze(3)
    pairs = [[x if isinstance(x, Constant) else x[head] for x in (left, right)] for head in range(left.shape[0])]
    try:
        return torch.stack([_mm(symbols, a, b, head) for head, (a, b) in enumerate(pairs)])
    except Unfusable:
        raise Unfusable("it calls bmm with another matrix for each sample") from None


def _mv(symbols: Symbols, matrix: Any, vector: Any) -> Tensor:
    if isinstance(vector, Constant):
        return _times_weight(symbols, matrix, vector, None, False).squeeze(1)
    return _mm(symbols, matrix, vector.unsqueeze(1)).squeeze(1)


def _with_addend(
    multiply: Callable[..., Tensor], symbols: Symbols, addend: Any, a: Any, b: Any, beta: float, alpha: float
) -> Tensor:
    do = symbols.graph.apply

    def total(x: Slice, y: Slice) -> Slice:
        y = y if alpha == 1 else do("multiply", y, alpha)
        return y if beta == 0 else do("add", x if beta == 1 else do("multiply", x, beta), y)

    if isinstance(a, Constant) and isinstance(b, Constant):
        raise Unfusable("it adds to a product of two constants in one operator")
    return symbols.apply(total, addend, multiply(symbols, a, b))


PRODUCTS: dict[str, Callable[..., Tensor]] = {
    "mm": _mm,
    "bmm": _bmm,
    "mv": _mv,
    "addmm": partial(_with_addend, _mm),
    "baddbmm": partial(_with_addend, _bmm),
    "addmv": partial(_with_addend, _mv),
}
