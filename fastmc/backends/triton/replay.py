"""Cuts the host time of the Triton launchers, by recording a run and replaying it for calls of the same signature.

A launcher's Python code computes tiles, views and scratch tensors, and then Triton looks up each compiled kernel. All
of that follows from the signature. So the second call of a signature is recorded on a tape: a list of kernel launches
and torch ops. On the tape, a tensor is a view of a slot, which is one of the launcher's arguments or a tensor that it
allocated. Later calls allocate one workspace and run the list with their own addresses. A signature that comes only
once is never recorded.

A launcher must therefore never branch on a tensor's values, nor cache a tensor between calls.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastmc import private
from fastmc.backends.signature import SignatureCache, signature

_ALIGNMENT = 256  # bytes, of each piece of the workspace
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_NO_DEVICE_SWITCH = nullcontext()


class _TensorRef(NamedTuple):
    """A tensor on a tape, described as a view of the tensor in a slot."""

    slot: int
    offset: int  # in elements, from the start of the slot's tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    is_whole: bool  # whether it is the slot's tensor itself

    def resolve(self, slots: Sequence[Any]) -> Tensor:
        base: Tensor = slots[self.slot]
        return base if self.is_whole else base.as_strided(self.shape, self.strides, base.storage_offset() + self.offset)


def _map_nested(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """`value` with `replace` applied to everything of type `kind` in its nested tuples and lists."""
    if isinstance(value, kind):
        return replace(value)
    if not isinstance(value, (tuple, list)):
        return value
    items = [_map_nested(item, kind, replace) for item in value]
    return value._make(items) if hasattr(value, "_make") else type(value)(items)


def _find_nested(value: Any, kind: type) -> list[Any]:
    """Everything of type `kind` in the nested tuples and lists of `value`."""
    if isinstance(value, kind):
        return [value]
    return [x for item in value for x in _find_nested(item, kind)] if isinstance(value, (tuple, list)) else []


class _TorchStep(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...]
    results: tuple[tuple[int, int], ...]  # for each new tensor, its position among the results and its slot

    def run(self, slots: list[Any]) -> None:
        args, options = _map_nested((self.args, self.options), _TensorRef, lambda ref: ref.resolve(slots))
        result = self.function(*args, **dict(options))
        for position, slot in self.results:
            slots[slot] = result if isinstance(result, Tensor) else result[position]


class _KernelStep(NamedTuple):
    start: Callable[..., Any]  # Triton's public launcher, which takes tensors
    direct: Callable[[int, tuple[Any, ...]], None] | None  # the compiled kernel's launcher, which takes addresses
    args: tuple[Any, ...]

    def run(self, slots: list[Any]) -> None:
        self.start(*_map_nested(self.args, _TensorRef, lambda ref: ref.resolve(slots)))


class _Recorder(private.DispatchMode):
    """Records the torch ops and kernel launches of one run of a launcher, which otherwise runs as usual."""

    def __init__(self, arguments: Sequence[Tensor | None]) -> None:
        super().__init__()
        self.slots: list[Any] = list(arguments)
        self.steps: list[_TorchStep | _KernelStep] = []
        self.is_complete = True  # False once anything has happened that a tape cannot repeat
        # Maps a tensor's id to its slot. The entry also holds the tensor, so that its id cannot be reused.
        self._slot_by_id = {id(x): (slot, x) for slot, x in enumerate(arguments) if x is not None}

    def _ref(self, x: Tensor) -> _TensorRef | None:
        slot = self._slot_by_id[id(x)][0] if id(x) in self._slot_by_id else None
        base = None if slot is None else self.slots[slot]
        if slot is None or base is None or base.dtype != x.dtype:
            self.is_complete = False
            return None
        offset = int(x.storage_offset() - base.storage_offset())
        return _TensorRef(slot, offset, tuple(x.shape), x.stride(), x.itemsize, x is base)

    def add_launch(self, start: Callable[..., Any], args: tuple[Any, ...], compiled: Any, programs: int) -> None:
        refs = _map_nested(args, Tensor, self._ref)
        self.steps.append(_KernelStep(start, private.triton_launcher(compiled, programs), refs))

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        result = function(*args, **(options or {}))
        if _active.launching:  # These ops come from Triton's interpreter, and not from the launcher.
            return result
        op_args = tuple(args), tuple((options or {}).items())
        refs, inputs = _map_nested(op_args, Tensor, self._ref), _find_nested(op_args, Tensor)
        outputs = [result] if isinstance(result, Tensor) else result
        # The launcher could branch on a number read from a tensor, and an in-place view changes a slot's layout.
        if not isinstance(outputs, (tuple, list)) or torch.Tag.inplace_view in function.tags:
            self.is_complete = False
            return result
        results = []
        for position, y in enumerate(outputs):
            viewed = next((x for x in inputs if x.untyped_storage() is y.untyped_storage()), None)
            if viewed is None:
                results.append((position, len(self.slots)))
                self._slot_by_id[id(y)] = len(self.slots), y
                self.slots.append(y)
            elif id(viewed) in self._slot_by_id:
                self._slot_by_id.setdefault(id(y), (self._slot_by_id[id(viewed)][0], y))
        if results or private.writes_an_argument(function):
            self.steps.append(_TorchStep(function, refs[0], refs[1], tuple(results)))
        return result


class _Active(threading.local):
    recorder: _Recorder | None = None
    launching = False


_active = _Active()


def launch(start: Callable[..., Any], args: tuple[Any, ...], programs: int) -> None:
    """Launch a kernel with `start(*args)`, and add it to the tape if one is being recorded."""
    if _active.recorder is None:
        start(*args)
        return
    _active.launching = True
    try:
        compiled = start(*args)
    finally:
        _active.launching = False
    _active.recorder.add_launch(start, args, compiled, programs)


def _is_allocation(step: _TorchStep | _KernelStep) -> bool:
    return isinstance(step, _TorchStep) and step.function.overloadpacket.__name__ in _ALLOCATIONS


def _source(value: Any, address: Callable[[_TensorRef], str], constants: list[Any]) -> str:
    """Python source for a kernel's arguments, with an address for each tensor. Other values go into `constants`."""
    if isinstance(value, _TensorRef):
        return address(value)
    if _find_nested(value, _TensorRef):
        return f"({''.join(_source(item, address, constants) + ', ' for item in value)})"
    constants.append(value)
    return f"constants[{len(constants) - 1}]"


class _Tape:
    """A finished recording. It holds no tensor, and several threads may play it at once."""

    def __init__(self, recorder: _Recorder, argument_count: int) -> None:
        self._empty_slots = [None] * (len(recorder.slots) - argument_count)
        self._workspace_bytes = 0
        # Scratch that only compiled kernels touch needs no tensor of its own, so it all shares one allocation.
        needs_tensor = {
            ref.slot
            for step in recorder.steps
            if not _is_allocation(step) and (isinstance(step, _TorchStep) or step.direct is None)
            for ref in _find_nested((step.args, getattr(step, "options", ())), _TensorRef)
        }
        self._offsets: dict[int, int] = {}  # each slot's byte offset in the workspace
        self._steps: list[Callable[[list[Any], int, int], None]] = []
        for step in recorder.steps:
            if isinstance(step, _KernelStep) and step.direct is not None:
                self._steps.append(self._direct_launch(step))
            elif isinstance(step, _KernelStep) or not _is_allocation(step):
                self._steps.append(lambda slots, *_, run=step.run: run(slots))
            else:
                [(_, slot)] = step.results
                self._allocation(slot, recorder.slots[slot], slot in needs_tensor)

    def _allocation(self, slot: int, tensor: Tensor, needs_tensor: bool) -> None:
        if not needs_tensor:
            self._offsets[slot] = self._workspace_bytes
            self._workspace_bytes += -(-tensor.untyped_storage().nbytes() // _ALIGNMENT) * _ALIGNMENT
            return
        shape, strides, dtype, device = tensor.shape, tensor.stride(), tensor.dtype, tensor.device

        def allocate(slots: list[Any], *_: int) -> None:
            slots[slot] = torch.empty_strided(shape, strides, dtype=dtype, device=device)

        self._steps.append(allocate)

    def _direct_launch(self, step: _KernelStep) -> Callable[[list[Any], int, int], None]:
        def address(ref: _TensorRef) -> str:
            offset = ref.offset * ref.itemsize
            if 0 in ref.shape:
                return "0"  # torch's address for an empty tensor
            if ref.slot in self._offsets:
                return f"workspace + {self._offsets[ref.slot] + offset}"
            return f"slots[{ref.slot}].data_ptr() + {offset}"

        # Walking the nested arguments on each call would take longer than the launch, so one expression builds them.
        constants: list[Any] = []
        source = f"lambda slots, workspace, stream: direct(stream, {_source(step.args, address, constants)})"
        return eval(source, {"direct": step.direct, "constants": constants})  # type: ignore[no-any-return]

    def play(self, arguments: list[Any]) -> None:
        """Run the tape on `arguments`, the launcher's flattened arguments, of which the first is a tensor."""
        first, slots = arguments[0], arguments + self._empty_slots
        workspace = first.new_empty(self._workspace_bytes, dtype=torch.uint8) if self._workspace_bytes else None
        address, index = 0 if workspace is None else workspace.data_ptr(), first.get_device()
        with _NO_DEVICE_SWITCH if index < 0 or index == torch.cuda.current_device() else torch.cuda.device(index):
            stream = 0 if index < 0 else private.current_stream(index)
            for step in self._steps:
                step(slots, address, stream)


_SEEN_ONCE, _NOT_RECORDABLE = "seen once", "not recordable"


class ReplayingLauncher:
    """Wraps a launcher module, so that its forward and backward are recorded and replayed, with autocast off."""

    def __init__(self, module: Any) -> None:
        self.module, self.NEEDS_OUTPUTS, self.allocate_saved = module, module.NEEDS_OUTPUTS, module.allocate_saved
        self.tapes: SignatureCache[_Tape | str] = SignatureCache()

    def forward(self, call: Any, outputs: Sequence[Tensor], saved: Sequence[Tensor]) -> None:
        self._run(self.module.forward, call, tuple(outputs), tuple(saved))

    def backward(self, call: Any, saved: Sequence[Tensor], output_grads: Sequence[Tensor | None], grads: Any) -> None:
        self._run(self.module.backward, call, tuple(saved), tuple(output_grads), grads)

    def _run(self, function: Callable[..., None], *groups: tuple[Any, ...]) -> None:
        key = signature(groups, private.allows_tf32())
        tape = self.tapes.get(key)
        with private.autocast_off(groups[0][0].device):
            if isinstance(tape, _Tape):
                tape.play(_flattened(groups))
            elif tape is _SEEN_ONCE:
                self.tapes.keep(key, _record(function, groups))
            else:
                function(*groups)
                self.tapes.keep(key, tape or _SEEN_ONCE)


def _flattened(groups: tuple[tuple[Any, ...], ...]) -> list[Any]:
    """The items of all the groups. One that is itself a tuple, as a stack's weights are, gives its own items."""
    return [y for group in groups for x in group for y in (x if type(x) is tuple else (x,))]


def _record(function: Callable[..., None], groups: tuple[tuple[Any, ...], ...]) -> _Tape | str:
    # Each argument gets its own tensor object, since this call may pass one tensor twice while the next does not.
    groups = _map_nested(groups, Tensor, Tensor.detach)
    arguments = [x if isinstance(x, Tensor) else None for x in _flattened(groups)]
    _active.recorder = recorder = _Recorder(arguments)
    try:
        with recorder:
            function(*groups)
    finally:
        _active.recorder = None
    return _Tape(recorder, len(arguments)) if recorder.is_complete else _NOT_RECORDABLE
