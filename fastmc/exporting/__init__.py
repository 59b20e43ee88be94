"""Each op written in standard operators, for exported files that run without fastmc: ONNX and `torch.jit.trace`.

These forms are correct at every batch size and length, whatever the example's sizes were. Most ops reuse the "torch"
backend. The recurrences have their own forms, because that backend loops in Python and branches on its masks' values.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from fastmc import private, tracing


def run(op: str, form: Callable[[Any], list[Tensor]], call: Any) -> list[Tensor]:
    """Compute the outputs of a checked call with its op's exported `form`, while `tracing.exporter()` is recording."""
    _check_sizes_can_change(op, call)
    device = call[0].device
    # The op's builder has already cast the inputs for autocast. Autocast is turned off only if it is on, because the
    # region that turns it off becomes part of the graph.
    with private.autocast_off(device) if torch.is_autocast_enabled(device.type) else nullcontext():
        outputs = form(call)
    _check_sizes_can_change(op, call)  # The form's own operators may have fixed a size.
    return outputs


def _check_sizes_can_change(op: str, call: Any) -> None:
    """Raise an error if the example's sizes would give a file that is silently wrong at other sizes."""
    for name, x in zip(call._fields, call, strict=True):
        if isinstance(x, Tensor):
            _check_tensor(op, name, x)


def _check_tensor(op: str, name: str, x: Tensor) -> None:
    if tracing.exporter() == "jit":
        if x.numel() == 0:  # The ops and torch take different branches for empty tensors.
            raise ValueError(
                f"{op}: {name} is empty in the example, so the trace would be wrong at other sizes: "
                "trace with a batch and lengths of at least 1"
            )
        return
    # Some of torch's operators fix a dynamic size that is 1 in the example, and the file still declares it dynamic.
    for axis, size in enumerate(x.shape):
        if torch.compiler.is_dynamo_compiling():
            # After any error the exporter retries with Dynamo, where a size that has been fixed looks like a static
            # one. So there every dynamic size that is 1 in the example is refused.
            is_unsafe = not tracing.is_always(size == 1) and size == 1
        else:
            is_unsafe = isinstance(size, torch.SymInt) and tracing.is_always(size == 1)
        if is_unsafe:
            raise ValueError(
                f"{op}: torch has fixed axis {axis} of {name} at 1, its size in the example, so the file would be "
                "wrong at other sizes: export with an example whose dynamic sizes are all at least 2"
            )
