"""A cheap host side for the Triton launchers: record what one does, and replay it for calls of the same signature.

A launcher's Python works out tiles, views and scratch, and then Triton searches for each compiled kernel. All of
that follows from the signature. So the second call of a signature is recorded on a tape, as a list of kernel
launches and torch ops whose tensors are named by where their memory comes from. Later calls allocate one workspace
and run down the list with fresh addresses. A signature that comes only once pays for no recording.

A launcher must therefore never branch on a tensor's values, nor keep a tensor between calls.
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
_UNCHANGED = nullcontext()


class _Place(NamedTuple):
    """A tensor on a tape. A slot is one of the launcher's own arguments, or a tensor that was made since."""

    slot: int
    offset: int  # in elements, from the slot's first
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    is_whole: bool  # whether it is the slot's tensor itself

    def among(self, slots: Sequence[Any]) -> Tensor:
        base: Tensor = slots[self.slot]
        return base if self.is_whole else base.as_strided(self.shape, self.strides, base.storage_offset() + self.offset)


def _substituted(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """`value` with `replace` applied to everything of type `kind` in its nested tuples and lists."""
    if isinstance(value, kind):
        return replace(value)
    if not isinstance(value, (tuple, list)):
        return value
    items = [_substituted(item, kind, replace) for item in value]
    return value._make(items) if hasattr(value, "_make") else type(value)(items)


def _gathered(value: Any, kind: type) -> list[Any]:
    """Everything of type `kind` in the nested tuples and lists of `value`."""
    if isinstance(value, kind):
        return [value]
    return [x for item in value for x in _gathered(item, kind)] if isinstance(value, (tuple, list)) else []


class _TorchStep(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...]
    results: tuple[tuple[int, int], ...]  # for each new tensor, its position among the results and its slot

    def run(self, slots: list[Any]) -> None:
        args, options = _substituted((self.args, self.options), _Place, lambda place: place.among(slots))
        found = self.function(*args, **dict(options))
        for position, slot in self.results:
            slots[slot] = found if isinstance(found, Tensor) else found[position]


class _KernelStep(NamedTuple):
    start: Callable[..., Any]  # Triton's public launch, which takes tensors
    direct: Callable[[int, tuple[Any, ...]], None] | None  # the compiled kernel's own, which takes addresses
    args: tuple[Any, ...]

    def run(self, slots: list[Any]) -> None:
        self.start(*_substituted(self.args, _Place, lambda place: place.among(slots)))


class _Recorder(private.DispatchMode):
    """Watches one run of a launcher. The run itself is an ordinary one."""

    def __init__(self, given: Sequence[Tensor | None]) -> None:
        super().__init__()
        self.slots: list[Any] = list(given)
        self.steps: list[_TorchStep | _KernelStep] = []
        self.is_complete = True  # False once anything has happened that a tape cannot repeat
        # Each tensor is held, so that no other can take its id.
        self._known = {id(x): (slot, x) for slot, x in enumerate(given) if x is not None}

    def _place(self, x: Tensor) -> _Place | None:
        slot = self._known[id(x)][0] if id(x) in self._known else None
        base = None if slot is None else self.slots[slot]
        if slot is None or base is None or base.dtype != x.dtype:
            self.is_complete = False
            return None
        offset = int(x.storage_offset() - base.storage_offset())
        return _Place(slot, offset, tuple(x.shape), x.stride(), x.itemsize, x is base)

    def add_launch(self, start: Callable[..., Any], args: tuple[Any, ...], compiled: Any, programs: int) -> None:
        places = _substituted(args, Tensor, self._place)
        self.steps.append(_KernelStep(start, private.triton_launcher(compiled, programs), places))

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        found = function(*args, **(options or {}))
        if _active.launching:  # the interpreter's own handling of tensors
            return found
        arguments = tuple(args), tuple((options or {}).items())
        places, inputs = _substituted(arguments, Tensor, self._place), _gathered(arguments, Tensor)
        outputs = [found] if isinstance(found, Tensor) else found
        # A number that was read from a tensor could steer the launcher, and a view made in place moves its tensor.
        if not isinstance(outputs, (tuple, list)) or torch.Tag.inplace_view in function.tags:
            self.is_complete = False
            return found
        results = []
        for position, y in enumerate(outputs):
            viewed = next((x for x in inputs if x.untyped_storage() is y.untyped_storage()), None)
            if viewed is None:
                results.append((position, len(self.slots)))
                self._known[id(y)] = len(self.slots), y
                self.slots.append(y)
            elif id(viewed) in self._known:
                self._known.setdefault(id(y), (self._known[id(viewed)][0], y))
        if results or private.writes_an_argument(function):
            self.steps.append(_TorchStep(function, places[0], places[1], tuple(results)))
        return found


class _Active(threading.local):
    recorder: _Recorder | None = None
    launching = False


_active = _Active()


def launch(start: Callable[..., Any], args: tuple[Any, ...], programs: int) -> None:
    """`start(*args)`, which launches a kernel. It goes on the tape if one is being recorded."""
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


def _source(value: Any, address: Callable[[_Place], str], constants: list[Any]) -> str:
    """A Python expression for a kernel's arguments, with an address for each tensor."""
    if isinstance(value, _Place):
        return address(value)
    if _gathered(value, _Place):
        return f"({''.join(_source(item, address, constants) + ', ' for item in value)})"
    constants.append(value)
    return f"constants[{len(constants) - 1}]"


class _Tape:
    """A finished recording. It holds no tensor, and several threads may play it at once."""

    def __init__(self, recorder: _Recorder, given_count: int) -> None:
        self._made = [None] * (len(recorder.slots) - given_count)
        self._workspace_bytes = 0
        # Scratch that only compiled kernels touch needs no tensor of its own, so it all shares one allocation.
        needs_tensor = {
            place.slot
            for step in recorder.steps
            if not _is_allocation(step) and (isinstance(step, _TorchStep) or step.direct is None)
            for place in _gathered((step.args, getattr(step, "options", ())), _Place)
        }
        self._starts: dict[int, int] = {}  # by slot, where it lies in the workspace
        self._steps: list[Callable[[list[Any], int, int], None]] = []
        for step in recorder.steps:
            if isinstance(step, _KernelStep) and step.direct is not None:
                self._steps.append(self._direct_launch(step))
            elif isinstance(step, _KernelStep) or not _is_allocation(step):
                self._steps.append(lambda slots, *_, run=step.run: run(slots))
            else:
                [(_, slot)] = step.results
                self._allocation(slot, recorder.slots[slot], slot in needs_tensor)

    def _allocation(self, slot: int, made: Tensor, needs_tensor: bool) -> None:
        if not needs_tensor:
            self._starts[slot] = self._workspace_bytes
            self._workspace_bytes += -(-made.untyped_storage().nbytes() // _ALIGNMENT) * _ALIGNMENT
            return
        shape, strides, dtype, device = made.shape, made.stride(), made.dtype, made.device

        def allocate(slots: list[Any], *_: int) -> None:
            slots[slot] = torch.empty_strided(shape, strides, dtype=dtype, device=device)

        self._steps.append(allocate)

    def _direct_launch(self, step: _KernelStep) -> Callable[[list[Any], int, int], None]:
        def address(place: _Place) -> str:
            offset = place.offset * place.itemsize
            if 0 in place.shape:
                return "0"  # as torch gives it
            if place.slot in self._starts:
                return f"workspace + {self._starts[place.slot] + offset}"
            return f"slots[{place.slot}].data_ptr() + {offset}"

        # Walking the nested arguments on each call would take longer than the launch, so one expression builds them.
        constants: list[Any] = []
        source = f"lambda slots, workspace, stream: direct(stream, {_source(step.args, address, constants)})"
        return eval(source, {"direct": step.direct, "constants": constants})  # type: ignore[no-any-return]

    def play(self, given: list[Any]) -> None:
        first, slots = given[0], given + self._made
        workspace = first.new_empty(self._workspace_bytes, dtype=torch.uint8) if self._workspace_bytes else None
        address, index = 0 if workspace is None else workspace.data_ptr(), first.get_device()
        with _UNCHANGED if index < 0 or index == torch.cuda.current_device() else torch.cuda.device(index):
            stream = 0 if index < 0 else private.current_stream(index)
            for step in self._steps:
                step(slots, address, stream)


_SEEN_ONCE, _NOT_RECORDABLE = "seen once", "not recordable"


class ReplayingLauncher:
    """A launcher module whose two passes are recorded and replayed. They run with autocast off."""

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
                tape.play([x for group in groups for x in group])
            elif tape is _SEEN_ONCE:
                self.tapes.keep(key, _record(function, groups))
            else:
                function(*groups)
                self.tapes.keep(key, tape or _SEEN_ONCE)


def _record(function: Callable[..., None], groups: tuple[tuple[Any, ...], ...]) -> _Tape | str:
    # Each argument gets a tensor object of its own, since the next call may not pass one tensor twice as this did.
    groups = _substituted(groups, Tensor, Tensor.detach)
    given = [x if isinstance(x, Tensor) else None for group in groups for x in group]
    _active.recorder = recorder = _Recorder(given)
    try:
        with recorder:
            function(*groups)
    finally:
        _active.recorder = None
    return _Tape(recorder, len(given)) if recorder.is_complete else _NOT_RECORDABLE
