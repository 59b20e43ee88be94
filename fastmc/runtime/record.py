"""The record that describes an op to the runtime. Each file in `fastmc.ops` defines one."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, get_type_hints

from torch import Tensor

from fastmc.backends.interface import Backend
from fastmc.runtime.arguments import Arguments
from fastmc.runtime.layouts import Layout, contiguous

# A runner takes a call and returns its outputs.
Runner = Callable[[Any], Sequence[Tensor]]
# A builder takes an op's arguments, and returns the checked call and the `Arguments` that checked it. A parameter that
# becomes a tensor field of the call must have that field's name.
Builder = Callable[..., tuple[Any, Arguments]]
Form = Callable[[Any], list[Tensor]]
# A field whose name ends in one of these is copied for backward, because the caller may change it after the call.
_MASK_SUFFIXES = ("mask", "reset", "batch_sizes", "cu_seq_q", "cu_seq_k")

RECORDS: dict[str, "OpRecord"] = {}


class Case(NamedTuple):
    """A small call for `fastmc check`: `function(*args)`, with float32 tensors on the CPU."""

    label: str
    function: Callable[..., Any]
    args: Sequence[Any]


@dataclass(eq=False)
class OpRecord:
    """One op, which can run on any backend. Every function here but `build` takes the op's call first.

    A call lists its tensors first, and its first tensor sets its device and dtype.
    """

    name: str  # This is also the name of the op's launchers, and its label in a profile.
    call_type: Any  # The op's named tuple in `backends.calls`.
    build: Builder
    shapes: Callable[[Any], list[tuple[int, ...]]]  # of the outputs
    flops: Callable[[Any], int]  # of forward's matrix products, with the padding, as in torch's own counts
    reference: Form
    stock: Form
    exported: Form  # in standard operators, for ONNX and `torch.jit.trace`
    cases: Callable[[], Iterable[Case]]
    first_layout: Callable[[Any, tuple[int, ...]], Layout] = lambda call, shape: contiguous(
        shape
    )  # of the first output
    # If a backend cannot take a call whole, this returns a function that computes it by running simpler calls.
    divide: Callable[[Any, Backend], Callable[[Runner, Any], Sequence[Tensor]] | None] = lambda call, backend: None
    # Whether the stock form runs on a kernel that has no second derivative. The reference then supplies that.
    needs_second_order: Callable[[Any], bool] = lambda call: False
    # Whether stock torch has one fused GPU kernel for just this call. Where nothing can be timed, that one serves it.
    is_fused_in_torch: Callable[[Any], bool] = lambda call: False
    # Whether a graph should hold the stock form inside the registered op, because it cannot be traced well.
    hides_stock: Callable[[Any], bool] = lambda call: False
    is_slow_only_on_cpu: bool = False  # If so, the stock form serves other devices, and no warning says so.
    stock_obeys_autocast: bool = False  # If not, the builder has applied autocast, and the stock form runs without it.
    has_backward: bool = True  # If not, the stock form serves every call that needs gradients or is being traced.

    def __post_init__(self) -> None:
        hints = list(get_type_hints(self.call_type).values())
        self.fields: tuple[str, ...] = self.call_type._fields
        self.single_count = sum(hint in (Tensor, Tensor | None) for hint in hints)
        self.has_tuple = tuple[Tensor, ...] in hints
        self.mask_positions = [i for i, field in enumerate(self.fields) if field.endswith(_MASK_SUFFIXES)]
        self.label = f"fastmc::{self.name}"
        RECORDS[self.name] = self

    def tensors(self, call: Any) -> tuple[Any, ...]:
        """The call's tensors as a flat tuple, with None for those that are absent."""
        count = self.single_count
        flat: tuple[Any, ...] = tuple(call[:count])
        return flat + tuple(call[count]) if self.has_tuple else flat

    def options(self, call: Any) -> tuple[Any, ...]:
        return tuple(call[self.single_count + self.has_tuple :])

    def call_of(self, tensors: Sequence[Any], options: tuple[Any, ...]) -> Any:
        """The inverse of `tensors` and `options`. `tuple.__new__` is faster than the named tuple's own constructor."""
        count = self.single_count
        fields = (*tensors[:count], tuple(tensors[count:]), *options) if self.has_tuple else (*tensors, *options)
        return tuple.__new__(self.call_type, fields)
