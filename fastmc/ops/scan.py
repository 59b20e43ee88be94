"""`scan`, which runs a user's recurrent cell over time. `fastmc.cells.traced` turns the cell into a graph."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmc import backends, private, reference, tracing
from fastmc.backends.calls import Scan
from fastmc.cells.loop import loop
from fastmc.cells.traced.graph import Unfusable, parsed
from fastmc.cells.traced.tracer import Step, trace
from fastmc.exporting.scan import scan as exported_loop
from fastmc.ops import cases
from fastmc.reference.masks import kept
from fastmc.runtime import autograd, choosing
from fastmc.runtime.arguments import Arguments
from fastmc.runtime.planning import Op
from fastmc.runtime.record import Case, OpRecord

_State = TypeVar("_State", bound=Tensor | Sequence[Tensor])
_WARNED: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()  # the reasons given for each module or function


def scan(
    cell: Callable[[Any, _State], _State],
    inputs: Tensor | Sequence[Tensor],
    state: _State,
    *,
    mask: Tensor | None = None,
    reset: Tensor | None = None,
    reverse: bool = False,
) -> tuple[Tensor, _State]:
    """Run `state = cell(x, state)` over time, as one fused kernel forward and one backward.

    Every tensor that the cell uses gets its gradient: its weights, and whatever else it closes over. The cell is run
    once on each call, to record what it does, so it may change between calls. Torch's random operators draw afresh for
    each step. A cell that cannot be fused runs as a plain loop, with one warning that says why.

    Args:
        cell: A module or function that maps one step's input and the state to the next state, as torch's cells do.
        inputs: A tensor `[B,T,...]`, or a tuple of those. The cell gets them in the same form, without the `T`.
        state: The initial state: a tensor `[B,H]`, or a tuple of those, whose widths may differ.
        mask: Either a bool or integer `[B,T]` mask, where nonzero keeps a position, or integer lengths `[B]`. A masked
            step leaves the state unchanged and outputs zeros.
        reset: A bool or integer `[B,T]` tensor, where nonzero starts a new sequence, from a state of zeros.
        reverse: Whether to take the steps from last to first.

    Returns:
        The pair `(outputs, state)`. `outputs` `[B,T,H]` holds the state's first tensor after each step, and `state` is
        the last state.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape or device, or the cell returns a state of another shape. Inside
            `use_backend("cpu")` or `"triton"`, so does a cell that cannot be fused.

    Example:
        >>> import torch
        >>> import fastmc
        >>> linear, norm = torch.nn.Linear(4 + 6, 6), torch.nn.LayerNorm(6)
        >>> def cell(x, h):
        ...     return norm(linear(torch.cat([x, h], 1))).tanh()
        >>> outputs, h = fastmc.scan(cell, torch.randn(2, 5, 4), torch.zeros(2, 6))
        >>> outputs.shape, h.shape
        (torch.Size([2, 5, 6]), torch.Size([2, 6]))
    """
    if torch.compiler.is_dynamo_compiling() and not private.forbids_graph_breaks():
        # Dynamo would unroll the loop. Outside its graph, the cell runs fused at every length.
        return torch.compiler.disable(scan)(cell, inputs, state, mask=mask, reset=reset, reverse=reverse)  # type: ignore[no-any-return]
    sequences, parts = _tensors("inputs", inputs), _tensors("state", state)
    check = _check(cell, sequences, parts)
    batch, steps = sequences[0].shape[:2]
    mask, reset = check.padding("mask", mask, batch, steps), check.flags("reset", reset, batch, steps)

    def step(current: Sequence[Tensor], before: Sequence[Tensor]) -> list[Tensor]:
        return _checked_state(cell(_like(inputs, current), _like(state, before)), state, before)

    result = None
    if _may_fuse(sequences, parts):
        try:
            result = _run_fused(cell, step, sequences, parts, mask, reset, bool(reverse), check)
        except Unfusable as error:
            reason = str(error)
            # The loop comes first, so that the cell's own error is the one that its author sees.
            result = _run_loop(step, sequences, parts, mask, reset, bool(reverse))
            _report(cell, reason)
    outputs, last = result or _run_loop(step, sequences, parts, mask, reset, bool(reverse))
    return outputs, _like(state, last)


def _tensors(name: str, value: Any) -> list[Tensor]:
    tensors = list(value) if isinstance(value, (tuple, list)) else [value]
    if not tensors or not all(isinstance(x, Tensor) for x in tensors):
        raise TypeError(f"scan: {name} is a {type(value).__name__}, but must be a tensor or a tuple of tensors")
    return tensors


def _like(structure: Any, tensors: Sequence[Tensor]) -> Any:
    """The inverse of `_tensors`."""
    if isinstance(structure, Tensor):
        return tensors[0]
    return type(structure)(*tensors) if hasattr(structure, "_fields") else type(structure)(tensors)


def _check(cell: Any, inputs: list[Tensor], state: list[Tensor]) -> Arguments:
    if not callable(cell):
        raise TypeError(f"scan: cell is a {type(cell).__name__}, but must be a module or a function")
    check = Arguments("scan", "state", state[0])
    for x in state:
        check.tensor("state", x)
        if x.dim() != 2 or x.shape[0] != state[0].shape[0] or x.shape[1] == 0:
            raise ValueError(
                f"scan: state has shape {tuple(x.shape)}, but each of its tensors must be [B,H], at least 1 wide"
            )
    for x in inputs:
        check.tensor("inputs", x)
        if x.dim() < 2 or x.shape[0] != state[0].shape[0] or x.shape[1] != inputs[0].shape[1]:
            raise check.wrong_shape("inputs", x, f"[{state[0].shape[0]},T,...]", "the batch first, and one T for all")
    return check


def _checked_state(result: Any, structure: Any, before: Sequence[Tensor]) -> list[Tensor]:
    after = list(result) if isinstance(result, (tuple, list)) else [result]
    shapes = [tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__ for x in after]
    expected = [tuple(x.shape) for x in before]
    if isinstance(result, Tensor) != isinstance(structure, Tensor) or shapes != expected:
        raise ValueError(f"scan: the cell returned {shapes}, but must return a state like its own, {expected}")
    return after


def _may_fuse(inputs: list[Tensor], state: list[Tensor]) -> bool:
    """If not, the cell runs as a loop with no warning: nothing about the cell itself is in the way."""
    if torch.compiler.is_compiling() or choosing.request.name in ("torch", "reference"):
        return False
    is_empty = any(x.numel() == 0 for x in inputs)
    return (
        not is_empty
        and all(x.dtype in backends.FUSED_DTYPES for x in state)
        and autograd.is_plain([*inputs, *state])
        and not state[0].is_meta
    )


def _run_fused(
    cell: Any,
    step: Step,
    inputs: list[Tensor],
    state: list[Tensor],
    mask: Any,
    reset: Any,
    reverse: bool,
    check: Arguments,
) -> tuple[Tensor, list[Tensor]] | None:
    """Return None if the kernels' trial has chosen stock torch, for which the cell's own loop is the fastest form."""
    requested = choosing.request.name
    name = requested if requested in ("cpu", "triton") else "triton" if state[0].is_cuda else "cpu"
    if decline := backends.KERNELS[name].declines(check.device):
        raise Unfusable(decline.reason if name == "triton" else f"its kernels are for a CPU, and {decline.reason}")
    may_round = check.autocast is not None or any(x.dtype != torch.float32 for x in state)
    # Under this backend, our own modules inside the cell run as operators that can be recorded.
    with choosing.use_backend("reference"):
        program, operands, dtypes, is_random = trace(cell, step, inputs, state, may_round)
    whole = state[0] if len(state) == 1 else torch.cat(state, 1)
    call = Scan(whole, mask, reset, operands, program, inputs[0].shape[1], reverse)
    if name == "triton":
        call = call._replace(operands=tuple(_no_coarser_than(x, whole.dtype) for x in operands))
        if decline := backends.triton.declines(check.device, call):
            raise Unfusable(decline.reason)
        # The loop would draw other random numbers, and a checkpointed call may get another verdict when it runs again.
        if not is_random and choosing.choose("scan", call, explain=False).backend == "torch":
            return None
    outputs, last = _OP(*call)
    parts = [last] if len(state) == 1 else _parts(last, [x.shape[1] for x in state])
    return outputs.to(dtypes[0]), [x.to(dtype) for x, dtype in zip(parts, dtypes, strict=True)]


def _no_coarser_than(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A trial holds every gradient to the precision of the state, so none may be rounded further inside the op."""
    has_gradient = x.requires_grad and torch.is_grad_enabled()
    return x.float() if has_gradient and torch.finfo(x.dtype).eps > torch.finfo(dtype).eps else x


def _parts(state: Tensor, widths: list[int]) -> Sequence[Tensor]:
    """Split a state into contiguous tensors. On a GPU, parts of one width share a launch."""
    if state.is_cpu or len(set(widths)) > 1:
        return [x.contiguous() for x in state.split(widths, 1)]
    stacked = state.view(len(state), len(widths), -1).transpose(0, 1).clone(memory_format=torch.contiguous_format)
    return stacked.flatten(0, 1).unsafe_chunk(len(widths))  # This is safe, since nothing else can write to `stacked`.


def _run_loop(
    step: Step, inputs: list[Tensor], state: list[Tensor], mask: Any, reset: Any, reverse: bool
) -> tuple[Tensor, list[Tensor]]:
    keep = None if mask is None else kept(mask, inputs[0], "scan: mask")
    if keep is not None:
        inputs = [torch.where(keep[(..., *[None] * (x.dim() - 2))], x, x.new_zeros(())) for x in inputs]
    if not tracing.is_recording() or torch.compiler.is_dynamo_compiling():
        return loop(step, inputs, state, keep, reset, reverse)
    keep = kept(None, inputs[0], "") if keep is None else keep
    return exported_loop(step, inputs, state, keep, torch.zeros_like(keep) if reset is None else reset, reverse)


def _report(cell: Any, reason: str) -> None:
    if (name := choosing.request.name) in ("cpu", "triton"):
        raise ValueError(f"scan: the {name!r} backend was requested, but the cell cannot be fused, since {reason}")
    owner = cell if isinstance(cell, torch.nn.Module) else getattr(cell, "__code__", type(cell))
    if reason not in (given := _WARNED.setdefault(owner, set())):
        given.add(reason)
        warnings.warn(f"fastmc.scan runs this cell as a plain loop, since {reason}", RuntimeWarning, stacklevel=3)


# The op that runs a cell's graph.


def _build(
    state: Tensor, mask: Any, reset: Any, operands: tuple[Tensor, ...], program: str, steps: int, reverse: bool
) -> tuple[Scan, Arguments]:
    """`scan` has checked these arguments."""
    return Scan(state, mask, reset, operands, program, steps, reverse), Arguments("scan", "state", state)


def _cases() -> Iterator[Case]:
    def layer_norm_gru(x: Tensor, mask: Tensor, h: Tensor, weight: Tensor, bias: Tensor) -> Any:
        def cell(x: Tensor, h: Tensor) -> Tensor:
            update, candidate = F.layer_norm(F.linear(torch.cat([x, h], 1), weight, bias), [40]).chunk(2, 1)
            return h.lerp(F.gelu(candidate), update.sigmoid())

        return scan(cell, x, h, mask=mask)

    yield Case("", layer_norm_gru, (torch.randn(4, 9, 36), cases.mask(9), torch.randn(4, 20), *cases.linear(40, 56)))


_OP = Op(
    OpRecord(
        "scan",
        Scan,
        _build,
        shapes=lambda call: [(len(call.state), call.steps, parsed(call.program).output_width), tuple(call.state.shape)],
        flops=lambda call: 2 * len(call.state) * call.steps * sum(x.numel() for x in call.operands if x.dim() == 2),
        reference=reference.scan,
        stock=reference.scan,
        exported=reference.scan,
        cases=_cases,
    )
)
