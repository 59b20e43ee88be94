"""What a backend with kernels of its own must provide. `docs/architecture.md` describes the whole path of a call."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor


class Decline(NamedTuple):
    """A backend's reason for leaving a call to stock torch."""

    reason: str
    is_able: bool = False  # If so, the kernels could run the call, but stock torch is faster.
    is_silent: bool = False  # If so, the call is meant for stock torch, and nobody is warned.


class Sizes(NamedTuple):
    """The sizes of a call that change from batch to batch."""

    batch: int
    length: int  # the steps, facts or context positions, or attention's queries
    other_length: int  # bi-attention's query positions, or attention's keys; otherwise 0

    def __str__(self) -> str:
        return " x ".join(map(str, self if self.other_length else self[:2]))


class Backend(Protocol):
    """The interface of `fastmc.backends.<name>`. Importing that must not import its kernels."""

    OPS: tuple[str, ...]
    DEVICE_TYPE: str  # Calls on this kind of device choose the backend automatically.
    READS_PACKED_ROWS: bool  # If not, the backend gets a padded copy of a PackedSequence.
    TAKES_STACKS: bool  # If not, it gets the layers of a recurrent module one at a time.

    def describe(self) -> str:
        """Return one line about the backend's state, for `fastmc info`."""

    def declines(self, device: torch.device, call: Any = None) -> Decline | None:
        """Say why `call`, or without one every call on `device`, should run elsewhere. `torch.compile` traces this."""

    def launcher(self, op: str) -> "Launcher":
        """Import the kernels of one op."""


class GpuBackend(Backend, Protocol):
    """A backend whose kernels have a trial before their first use. It never declines a call that it is able to run."""

    def trial_sizes(self, call: Any, sizes: Sizes) -> tuple[Sizes, ...]:
        """Return small sizes at which calls like `call`, taken together, run every kernel that it may run at `sizes`.

        The lengths in `sizes` are rounded up to powers of two.
        """

    def fingerprint(self) -> str:
        """Return a text that changes whenever the kernels, or the tools that compile them, do."""


class Launcher(Protocol):
    """Runs one op's kernels.

    `call` is the op's named tuple in `calls.py`. Outputs and gradients arrive allocated but uninitialised, dense and
    with a last stride of 1. The launcher must write every element of them.
    """

    NEEDS_OUTPUTS: bool  # whether backward's `saved` should end with forward's outputs

    def allocate_saved(self, call: Any) -> list[Tensor]:
        """Return empty tensors for what forward saves for backward. Read only shapes, which may be symbolic."""

    def forward(self, call: Any, outputs: Sequence[Tensor], saved: Sequence[Tensor]) -> None:
        """Fill `outputs` and `saved`. The latter is an empty sequence if no backward pass will follow."""

    def backward(self, call: Any, saved: Sequence[Tensor], output_grads: Sequence[Tensor | None], grads: Any) -> None:
        """Fill `grads`, which is a call of the same type with a gradient in each field, or None where none is wanted.

        Each of `output_grads` may have any strides, or may be None, which stands for zeros.
        """
