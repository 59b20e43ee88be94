"""Runs one step of a cell without real values, and lists the operators that touch the samples' rows.

A *row tensor* depends on the step's input, on the state or on random numbers. Any other tensor is a *constant*: a
weight, something else that the cell closes over, or what the cell computes from those. Constants are the same at every
step, so their operators simply run, with autograd, and the kernels get the results.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from fastmc import private
from fastmc.cells.traced import on_gpu
from fastmc.cells.traced.graph import Unfusable
from fastmc.weights import FrozenWeight

aten = torch.ops.aten
# The commonest operators, whose result is like their first argument unless that is broadcast or promoted.
_KEEP_THE_SHAPE = frozenset(["add", "sub", "mul", "div", "maximum", "sigmoid", "tanh", "exp", "relu"])
_DELICATE = ("detach", "native_batch_norm")


class Row(Tensor):
    """A row tensor. Its values mean nothing, so whatever would read them past the recorder is refused."""

    __torch_function__ = private.no_torch_function
    reference: tuple[str, int]

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Unfusable("it reads a tensor's values in Python, or puts a hook on a tensor")

    numpy = tolist = data_ptr = __dlpack__ = __repr__ = register_hook = retain_grad = _refuse  # type: ignore[assignment]


@dataclass(eq=False)
class Traits:
    operator: Any
    decompose: Callable[..., Any] | None
    name: str  # without the underscore of an operator that works in place
    is_random: bool
    writes: bool
    is_view: bool


_TRAITS: dict[int, Traits] = {}  # by the operator's id, which is much quicker to get than its hash


def traits_of(operator: Any) -> Traits:
    name = operator.name().partition("::")[2].partition(".")[0]
    writes = private.writes_an_argument(operator)
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    name = name.removesuffix("_") if writes and not name.startswith("__") else name
    decompose = on_gpu.FUSED_CELLS.get(name) or private.composite_kernel(operator)
    traits = Traits(operator, decompose, name, is_random, writes, private.returns_a_view(operator))
    return _TRAITS.setdefault(id(operator), traits)


class Recorder(private.DispatchMode):
    """In `steps`, a tensor is ("row", its index in `rows`) or ("constant", its index in `constants`).

    `known` holds the names of the operators that can be fused. Any other is refused before it runs.
    """

    def __init__(self, known: frozenset[str], is_on_cpu: bool) -> None:
        super().__init__()
        self._stand_in = _stand_in if is_on_cpu else on_gpu.stand_in
        self.steps: list[tuple[Any, ...]] = []  # each an operator's traits, its arguments, its options and its results
        self.rows: list[Row] = []
        self.constants: list[Tensor] = []
        self.frozen: dict[int, FrozenWeight] = {}  # by the id of the placeholder for its transpose
        self.read: dict[int, Tensor] = {}  # every constant that an operator has read, by id
        self.refusal: str | None = None  # It is kept here too, in case the cell catches the exception.
        self._known, self._needs_gradients = known, torch.is_grad_enabled()
        self._references: dict[int, tuple[str, int]] = {}  # of the constants, by id
        self._made: list[Tensor] = []  # the constants that this step has allocated
        self._turned: set[int] = set()  # the memory of those that it has since written rows into

    def add_row(self, x: Tensor) -> tuple[str, int]:
        if type(x) is not Row:
            x.__class__ = Row
            x.reference = "row", len(self.rows)  # type: ignore[attr-defined]
            self.rows.append(x)  # type: ignore[arg-type]
        return x.reference  # type: ignore[attr-defined, no-any-return]

    def describe(self, x: Any) -> Any:
        """Turn an argument into a value that can be hashed and compared."""
        if type(x) is Row:
            return x.reference
        if isinstance(x, Tensor):
            if id(x) not in self._references:
                self._references[id(x)] = "constant", len(self.constants)
                self.constants.append(x)
                self.read[id(x)] = x
            return self._references[id(x)]
        return ("list", *map(self.describe, x)) if isinstance(x, (list, tuple)) else x

    def _refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or reason
        raise Unfusable(reason)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        traits, kwargs = _TRAITS.get(id(operator)) or traits_of(operator), kwargs or {}
        if traits.decompose:  # Autograd has done this already, except in inference mode.
            with self:
                return traits.decompose(*args, **kwargs)
        if not args or type(args[0]) is not Row:
            values = [*args, *kwargs.values()]
            values += [x for group in values if type(group) in (list, tuple) for x in group]
            if Row not in map(type, values) and not traits.is_random and traits.name != "empty_like":
                return self._run_on_constants(operator, traits, args, kwargs, values)
        if kwargs or traits.writes or traits.name in _DELICATE or traits.name not in self._known:
            traits = self._checked(traits, args, kwargs)
        if self._needs_gradients and not torch.is_grad_enabled() and traits.name != "detach":
            self._refuse(f"it calls {operator} in an autograd.Function, a backward hook or a no_grad block")
        described = tuple([x.reference if type(x) is Row else self.describe(x) for x in args])
        options = tuple([(name, self.describe(x)) for name, x in kwargs.items()]) if kwargs else ()
        result = self._stand_in(traits, args, kwargs)
        results = (self.add_row(result),) if isinstance(result, Tensor) else tuple(map(self.add_row, result))
        self.steps.append((traits, described, options, results))
        return result

    def _checked(self, traits: Traits, args: Any, kwargs: Any) -> Traits:
        """Refuse an operator on rows that cannot be fused, or return the one to record for it."""
        if traits.name == "_local_scalar_dense":
            self._refuse("it branches on a tensor's values")
        if traits.name not in self._known or "out" in kwargs or kwargs.get("generator") is not None:
            self._refuse(f"it calls {traits.operator}")
        if traits.name == "native_batch_norm" and args[5]:
            self._refuse("it calls batch_norm in training mode, which mixes the samples")
        if traits.writes and type(args[0]) is not Row:
            self._make_row(args[0], traits.operator)
        # Torch's factories end with a `detach`, which must not count as one.
        return traits_of(aten.alias.default) if traits.name == "detach" and not args[0].requires_grad else traits

    def _run_on_constants(self, operator: Any, traits: Traits, args: Any, kwargs: Any, values: list[Any]) -> Any:
        if traits.writes:
            for target in private.tree_leaves(kwargs.get("out", args[0])):
                self._check_is_own(target, operator)
        if self._turned and any(isinstance(x, Tensor) and memory_of(x) in self._turned for x in values):
            self._refuse("it writes rows into a view of a constant")
        self.read.update([(id(x), x) for x in values if isinstance(x, Tensor)])
        if traits.name == "t" and type(args[0]) is FrozenWeight:  # `F.linear` does this before its product.
            return self._transpose_frozen(args[0])
        args = [self.frozen[id(x)].thaw().t() if id(x) in self.frozen else x for x in args] if self.frozen else args
        result = operator(*args, **kwargs)
        if isinstance(result, Tensor) and not traits.writes and not traits.is_view:
            self._made.append(result)
        return result

    def _transpose_frozen(self, weight: FrozenWeight) -> Tensor:
        placeholder = torch.zeros((), dtype=weight.dtype, device="cpu").expand(weight.shape[::-1])
        self.frozen[id(placeholder)], self.read[id(placeholder)] = weight, placeholder
        return placeholder

    def _check_is_own(self, x: Tensor, operator: Any) -> None:
        """A step may write only to a constant that it has made itself, and that no row operator has read yet."""
        if memory_of(x) not in map(memory_of, self._made) or memory_of(x) in map(memory_of, self.constants):
            self._refuse(f"it changes a tensor of its own with {operator}")

    def _make_row(self, x: Tensor, operator: Any) -> None:
        """Let an operator write rows into a new constant, as in `total = torch.zeros(...); total += h`."""
        self._check_is_own(x, operator)
        if x.requires_grad:
            self._refuse(f"it writes into a constant with {operator}")
        self._turned.add(memory_of(x))
        copy = self.describe(x.clone())
        self.steps.append((traits_of(aten.clone.default), (copy,), (), (self.add_row(x),)))


def memory_of(x: Tensor) -> int:
    """A number that is the same for a tensor and its views."""
    return id(x) if type(x) is FrozenWeight else Tensor.untyped_storage(x).data_ptr() or id(x)


def _stand_in(traits: Traits, args: Any, kwargs: Any) -> Any:
    """Return tensors like the operator's results. It spares the commonest, and draws no random number."""
    if (
        traits.name in _KEEP_THE_SHAPE
        and not traits.writes
        and args[0].dtype == torch.float32
        and args[0].is_contiguous()
    ):
        first, shape = args[0], args[0].shape
        if len(args) == 1 or (type(args[1]) is Row and args[1].shape == shape and args[1].dtype == first.dtype):
            return private.empty_cpu(tuple(shape), first.stride(), first.dtype)
    if traits.name in ("mm", "addmm") and not traits.writes:
        left, right = args[-2:]
        if left.dim() == right.dim() == 2 and left.shape[1] == right.shape[0] and left.dtype == right.dtype:
            return private.empty_cpu((left.shape[0], right.shape[1]), (right.shape[1], 1), left.dtype)
    if not traits.is_random:
        return traits.operator(*args, **kwargs)
    if traits.writes:
        return args[0]
    if traits.name == "native_dropout":
        return torch.zeros_like(args[0]), torch.zeros_like(args[0], dtype=torch.bool)
    if isinstance(args[0], Tensor):
        return torch.zeros_like(args[0], dtype=kwargs.get("dtype"))
    return torch.zeros(next(x for x in args if isinstance(x, (list, tuple))), dtype=kwargs.get("dtype"), device="cpu")
