"""Records a cell on every call, and returns the graph for that record together with this call's operands."""

import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastmc.cells.traced.graph import Unfusable
from fastmc.cells.traced.lowering import KNOWN, lower
from fastmc.cells.traced.recording import Recorder, Row, memory_of
from fastmc.cells.traced.side_effects import Snapshot
from fastmc.cells.traced.symbols import Operand

# A step maps the flat lists of one step's inputs and of the state's parts to the next state's parts.
Step = Callable[[Sequence[Tensor], Sequence[Tensor]], list[Tensor]]
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_CAPACITY = 256


class Traced(NamedTuple):
    program: str
    operands: tuple[Tensor, ...]
    dtypes: list[torch.dtype]  # of the parts of the next state
    is_random: bool  # whether any operand has just been drawn


class _Program(NamedTuple):
    text: str
    operands: list[Operand]


class _Record(NamedTuple):
    key: tuple[Any, ...]  # everything about the step except its constants' values
    recorder: Recorder
    results: list[Any]
    dtypes: list[torch.dtype]


_PROGRAMS: dict[tuple[Any, ...], _Program | str] = {}  # A string is the reason why a record cannot be fused.


def trace(cell: Any, step: Step, inputs: Sequence[Tensor], state: Sequence[Tensor], may_round: bool) -> Traced:
    """`step` calls `cell`. `may_round` is as in `lower`. This raises `Unfusable` if the cell must run as a loop."""
    record = _record(cell, step, inputs, state)
    if (program := _PROGRAMS.get(key := (record.key, may_round))) is None:
        _check_second_step(record, cell, step, inputs, state)
        try:
            program = _compile(record, len(inputs), len(state), may_round)
        except Unfusable as error:
            program = str(error)
        if len(_PROGRAMS) >= _CAPACITY:
            _PROGRAMS.clear()
        _PROGRAMS[key] = program
    if isinstance(program, str):
        raise Unfusable(program)
    operands = [_operand(x, record.recorder, inputs) for x in program.operands]
    return Traced(program.text, tuple(operands), record.dtypes, any(x[0] == "noise" for x in program.operands))


def _record(cell: Any, step: Step, inputs: Sequence[Tensor], state: Sequence[Tensor]) -> _Record:
    recorder, needs_gradients = Recorder(KNOWN, state[0].is_cpu), torch.is_grad_enabled()
    shapes = [(x.shape[0], *x.shape[2:]) for x in inputs] + [x.shape for x in state]
    device = state[0].device
    new = torch.zeros if device.type == "cpu" else torch.empty  # On a GPU nothing reads them, and zeros cost a launch.
    probes = [new(shape, dtype=x.dtype, device=device) for shape, x in zip(shapes, [*inputs, *state], strict=True)]
    for x in probes:
        recorder.add_row(x.requires_grad_(needs_gradients and x.is_floating_point()))

    # Autograd's nodes hold `pack` where the garbage collector cannot see it, so it must not lead back to their rows.
    frozen = recorder.frozen

    def pack(x: Tensor) -> Tensor | None:
        """No gradient will pass through the recorded rows, so what their operators save is dropped."""
        return None if type(x) is Row or id(x) in frozen else x.detach()

    snapshot, error = Snapshot(cell), None
    try:
        # These hooks also hide the step from activation checkpointing, which counts the tensors that are saved.
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x), recorder:
            results = step(probes[: len(inputs)], probes[len(inputs) :])
    except Exception as raised:  # If the cell is at fault, the plain loop will raise the error again.
        error = str(raised) if isinstance(raised, Unfusable) else f"recording it raised {raised!r}"

    def is_recomputed(old: Any, new: Any) -> bool:
        """Pruning and `weight_norm` assign the same weight on every call, without reading the last one."""
        return (
            isinstance(old, Tensor)
            and isinstance(new, Tensor)
            and type(new) is not Row
            and id(old) not in recorder.read
        )

    changed = snapshot.undo_changes(is_recomputed)
    if reason := recorder.refusal or error or (changed and f"it changes its own state ({changed})"):
        raise Unfusable(reason)
    described = [recorder.describe(x) for x in results]
    kinds = [(x.shape, x.dtype, x.is_cpu, id(x) in recorder.frozen) for x in (*probes, *recorder.constants)]
    key = tuple(recorder.steps), tuple(described), tuple(kinds), len(inputs)
    return _Record(key, recorder, described, [x.dtype for x in results])


def _check_second_step(
    first: _Record, cell: Any, step: Step, inputs: Sequence[Tensor], state: Sequence[Tensor]
) -> None:
    """Refuse a cell that does something else at its second step, for a cause that no snapshot shows."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    second = _record(cell, step, inputs, state)
    if python_state != random.getstate() or not all(map(np.array_equal, numpy_state, np.random.get_state())):
        raise Unfusable("it draws random numbers from Python or NumPy")
    pairs = zip(first.recorder.constants, second.recorder.constants, strict=False)
    if first.key != second.key or not all(a is b or a.allclose(b, 0, 0, equal_nan=True) for a, b in pairs):
        raise Unfusable("its second step differs from its first")


def _compile(record: _Record, inputs: int, states: int, may_round: bool) -> _Program:
    recorder = record.recorder
    if not {*map(memory_of, recorder.rows)}.isdisjoint(map(memory_of, recorder.constants)):
        raise Unfusable("it reads a tensor's memory in a way that cannot be recorded")
    devices = recorder.rows[0].device, torch.device("cpu")  # Torch lets a scalar on the CPU meet any tensor.
    if any(
        x.device not in devices[: 1 if x.dim() else 2] or x.layout != torch.strided or x.is_complex()
        for x in recorder.constants
    ):
        raise Unfusable("it uses a tensor that is sparse, complex or on another device")
    with torch.device("cpu"), torch.inference_mode():
        symbols = lower(recorder, inputs, states, record.results, may_round)
    # An operand that the result does not depend on must get no gradient, so the others are numbered again.
    graph, readers = symbols.graph, ("input", "vector", "product")
    needed = [graph.nodes[index] for index in graph.needed_by([graph.next_state])]
    used = sorted({node.detail for node in needed if node.operation in readers})
    numbers = {old: new for new, old in enumerate(used)}
    graph.nodes = [
        x._replace(detail=numbers.get(x.detail, -1 - x.detail)) if x.operation in readers else x for x in graph.nodes
    ]
    return _Program(graph.serialised(), [symbols.operands[index] for index in used])


def _operand(operand: Operand, recorder: Recorder, inputs: Sequence[Tensor]) -> Tensor:
    (batch, steps), (kind, (first, *rest)) = inputs[0].shape[:2], operand
    device = inputs[0].device
    if kind == "noise":
        width, method, *parameters = rest
        return getattr(torch.empty((batch, steps, width), dtype=torch.float32, device=device), method)(*parameters)  # type: ignore[no-any-return]
    if kind == "countdown":
        return torch.arange(first, 0, -1, dtype=torch.float32, device=device)
    x: Tensor = inputs[first] if kind == "input" else recorder.constants[first]
    if id(x) in recorder.frozen:
        return recorder.frozen[id(x)]
    x = x if x.dtype in _FLOATS else x.float()
    x = x if x.device == device else x.to(device, non_blocking=True)
    if kind == "input":
        return x if x.dim() == 3 else x.reshape(batch, steps, -1)
    if kind == "sample":
        return x.reshape(batch, 1, -1).expand(-1, steps, -1)
    if kind == "vector":
        return x if x.dim() == 1 else x.reshape(-1)
    head, transposes, start, depth = rest
    x = x.unsqueeze(0) if x.dim() == 1 else x if head is None else x[head]
    x = x.t() if transposes else x
    x = x if depth == x.shape[1] else x.narrow(1, start, depth)
    return x if x.stride(1) == 1 and x.is_cpu else x.contiguous()
