"""Translates the operators that a `Recorder` has listed into a graph."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastmc import private
from fastmc.cells.traced.formulas import FORMULAS, TESTS, is_true
from fastmc.cells.traced.graph import Unfusable
from fastmc.cells.traced.products import PRODUCTS
from fastmc.cells.traced.recording import Recorder, Traits, memory_of
from fastmc.cells.traced.reductions import REDUCTIONS
from fastmc.cells.traced.symbols import Constant, Symbols

# These only move elements, so they are run on the ids themselves.
_MOVES = (
    *("view", "_unsafe_view", "_reshape_alias", "alias", "expand", "squeeze", "unsqueeze", "permute", "transpose", "t"),
    *("select", "slice", "diagonal", "unfold", "unbind", "flip", "roll", "repeat", "cat", "stack", "clone", "copy"),
    *("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes"),
)
# Each of these gives a tensor of one value: the argument of this name, or this number.
_FILLS: dict[str, str | float] = {
    **dict.fromkeys(["zeros_like", "new_zeros", "zero", "empty_like", "new_empty", "new_empty_strided"], 0),
    **dict.fromkeys(["ones_like", "new_ones"], 1),
    **dict.fromkeys(["full_like", "new_full"], "fill_value"),
    "fill": "value",
}
# Each of these draws from one of the in-place methods of a tensor, with the arguments of these names.
_DRAWS = {
    **dict.fromkeys(["rand", "rand_like"], ("uniform_",)),
    **dict.fromkeys(["randn", "randn_like"], ("normal_",)),
    "uniform": ("uniform_", "from", "to"),
    "exponential": ("exponential_", "lambd"),
}
_OTHERS = ("detach", "_to_copy", "constant_pad_nd", "bernoulli", "normal", "native_dropout")
KNOWN = frozenset([*_MOVES, *_FILLS, *_DRAWS, *_OTHERS, *FORMULAS, *TESTS, *REDUCTIONS, *PRODUCTS])
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def lower(recorder: Recorder, inputs: int, states: int, results: Sequence[Any], may_round: bool) -> Symbols:
    """The first rows of the recorder are the `inputs`, and then the `states`. `results` describes the next state.

    The graph computes in float32 throughout. `may_round` says that the cell runs in half precision, so that its casts
    to that can be left out.
    """
    lowering = _Lowering(recorder, may_round)
    symbols, graph = lowering.symbols, lowering.symbols.graph
    for index, x in enumerate(recorder.rows[:inputs]):
        lowering.values[index] = symbols.of(
            graph.add("input", x[0].numel(), (), symbols.operand("input", index)), x.shape
        )
    widths = [x.shape[1] for x in recorder.rows[inputs : inputs + states]]
    for index, width in enumerate(widths):
        part = graph.cut(graph.add("state", sum(widths)), sum(widths[:index]), width)
        lowering.values[inputs + index] = symbols.of(part, (symbols.batch, width))
    for step in recorder.steps:
        try:
            lowering.add(*step)
        except Unfusable as error:
            raise Unfusable(f"{error}, in {step[0].operator}") from None
    parts = [symbols.rows(symbols.ids(lowering.resolve(x))) for x in results]
    if any(inner != row.width for [row], inner in parts):
        raise Unfusable("it mixes the samples of a batch")
    graph.next_state, graph.output_width = graph.join([row for [row], _ in parts]), widths[0]
    return symbols


class _Lowering:
    def __init__(self, recorder: Recorder, may_round: bool) -> None:
        self.symbols = Symbols(len(recorder.rows[0]))
        self.values: dict[int, Tensor] = {}  # the symbolic tensor of each of the recorder's rows
        self._recorder, self._may_round, self._draws = recorder, may_round, 0

    def resolve(self, x: Any) -> Any:
        """The inverse of `Recorder.describe`, with symbolic tensors."""
        if not isinstance(x, tuple):
            return x
        if x[0] == "list":
            return [self.resolve(y) for y in x[1:]]
        if x[0] == "row":
            return self.values[x[1]]
        constant = self._recorder.constants[x[1]]
        return Constant(x[1], tuple(constant.shape), id(constant) in self._recorder.frozen)

    def add(self, traits: Traits, described: Any, options: Any, outputs: Sequence[tuple[str, int]]) -> None:
        operator, real = traits.operator, [self._recorder.rows[index] for _, index in outputs]
        args, kwargs = [self.resolve(x) for x in described], {name: self.resolve(x) for name, x in options}
        self._check_dtypes(traits.name, real[0], [self._recorder.rows[x[1]] for x in described if _is_row(x)])
        if traits.name in _MOVES:
            results = private.tree_leaves(self._move(operator, args, kwargs))
        else:
            computed = self._compute(traits.name, private.named_arguments(operator, args, kwargs), real[0])
            results = computed if isinstance(computed, list) else [computed]
            if real[0].dtype == torch.bool and traits.name not in TESTS and not traits.is_view:
                results[0] = self.symbols.apply(partial(is_true, self.symbols.graph.apply), results[0])
            if traits.writes:
                results = [args[0].copy_(results[0])]
            elif traits.is_view:  # `detach` shares its memory, but not its gradient, so a later write would be lost.
                self._check_never_written(described[0], outputs[0])
            else:
                results = [_with_strides(x, like) for x, like in zip(results, real, strict=False)]
        # What else an operator returns, such as indices or saved statistics, gets ids that are refused if they are
        # used.
        results += [torch.full(like.shape, -1) for like in real[len(results) :]]
        self.values.update((index, x) for (_, index), x in zip(outputs, results, strict=True))

    def _check_never_written(self, *references: Any) -> None:
        memory = {memory_of(self._recorder.rows[index]) for _, index in references}
        position = next(i for i, step in enumerate(self._recorder.steps) if step[3][0] == references[-1])
        for traits, described, *_ in self._recorder.steps[position + 1 :]:
            if traits.writes and memory_of(self._recorder.rows[described[0][1]]) in memory:
                raise Unfusable("it changes a tensor in place after detaching it")

    def _check_dtypes(self, name: str, result: Tensor, rows: list[Tensor]) -> None:
        if name == "copy" and rows[0].dtype not in (rows[-1].dtype, torch.float32) and not self._may_round:
            raise Unfusable(f"it casts to {result.dtype}")
        if name in _MOVES and (name != "view" or result.dtype == rows[0].dtype):
            return
        is_allowed = result.dtype in (_FLOATS if self._may_round else _FLOATS[:1]) or result.dtype == torch.bool
        has_integers = any(x.dtype not in (*_FLOATS, torch.bool) for x in rows)
        if (
            not is_allowed
            or name == "view"
            or result.device != self._recorder.rows[0].device
            or (has_integers and name in TESTS)
        ):
            raise Unfusable(f"it computes in {rows[0].dtype if has_integers else result.dtype} on {result.device}")

    def _move(self, operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        def as_ids(x: Any) -> Any:
            return (
                [as_ids(y) for y in x] if isinstance(x, list) else self.symbols.ids(x) if isinstance(x, Constant) else x
            )

        return operator(*map(as_ids, args), **kwargs)

    def _compute(self, name: str, named: dict[str, Any], real: Tensor) -> Tensor | list[Tensor]:
        symbols, args = self.symbols, list(named.values())
        if formula := FORMULAS.get(name) or TESTS.get(name):
            return symbols.apply(partial(formula, symbols.graph.apply), *args)
        if function := REDUCTIONS.get(name):
            return function(symbols, symbols.ids(args[0]), *args[1:])
        if name in PRODUCTS:
            return PRODUCTS[name](symbols, *args)
        if name in _FILLS:
            return symbols.ids(named.get(fill := _FILLS[name], fill)).expand(real.shape)  # type: ignore[arg-type]
        if name == "detach":
            return symbols.apply(partial(symbols.graph.apply, "detach"), args[0])
        if name == "_to_copy":
            return symbols.ids(args[0])
        if name == "constant_pad_nd":
            return torch.nn.functional.pad(args[0], args[1], value=int(symbols.ids(args[2])))
        return self._draw(name, named, real.shape)

    def _draw(self, name: str, named: dict[str, Any], shape: Sequence[int]) -> Tensor | list[Tensor]:
        """Random numbers become an input, which torch draws for all the steps at once."""
        symbols, do = self.symbols, self.symbols.graph.apply

        def noise(method: str, *parameters: float) -> Tensor:
            if not shape or symbols.batch not in shape:
                raise Unfusable("it draws random numbers that the samples share")
            self._draws += 1
            width, inner = math.prod(shape) // symbols.batch, math.prod(shape[shape.index(symbols.batch) + 1 :])
            index = symbols.operand("noise", self._draws, width, method, *parameters)
            return symbols.of(symbols.graph.add("input", width, (), index), shape, inner)

        if name in _DRAWS:
            return noise(_DRAWS[name][0], *(named[x] for x in _DRAWS[name][1:]))
        if name == "normal":
            mean, std = named["mean"], named["std"]
            if not isinstance(mean, (int, float)) or not isinstance(std, (int, float)):  # Torch gives them no gradient.
                drawn = symbols.apply(lambda x, m, s: do("add", do("multiply", x, s), m), noise("normal_"), mean, std)
                return symbols.apply(partial(do, "detach"), drawn)
            return noise("normal_", mean, std)
        if name == "bernoulli":
            p = named.get("p", named["self"])
            return (
                noise("bernoulli_", p)
                if isinstance(p, float)
                else symbols.apply(partial(do, "less"), noise("uniform_"), p)
            )
        keep = 1.0 if named["train"] is False else 1 - named["p"]
        mask = noise("bernoulli_", keep)
        return [
            symbols.apply(lambda x, m: do("multiply", do("multiply", x, m), keep and 1 / keep), named["input"], mask),
            mask,
        ]


def _is_row(x: Any) -> bool:
    return isinstance(x, tuple) and x[0] == "row"


def _with_strides(ids: Tensor, like: Tensor) -> Tensor:
    """Copy `ids` into the layout that torch gave the real result, so that the same views of it are possible."""
    if ids.shape != like.shape:  # The real one has been reshaped in place since.
        return ids.clone(memory_format=torch.contiguous_format)
    return torch.empty_strided(like.shape, like.stride(), dtype=torch.int64).copy_(ids)
