"""Exporting `scan` as one loop, whose body is the user's cell.

The body of an exported loop cannot close over tensors. So the cell is first run once to find the tensors that it reads,
and the body then takes those as arguments.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastmc import private, tracing
from fastmc.exporting.time_loop import time_loop

Step = Callable[[Sequence[Tensor], Sequence[Tensor]], list[Tensor]]


class _Substituting(TorchFunctionMode):
    """Replaces some tensors wherever a function of torch gets them, and lists those from outside the block."""

    def __init__(self, own: Sequence[Tensor], old: Sequence[Tensor] = (), new: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self.outside: dict[int, Tensor] = {}
        self._own, self._replacements = {id(x): x for x in own}, dict(zip(map(id, old), new, strict=True))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def replace(x: Tensor) -> Tensor:
            if id(x) not in self._own:
                self.outside[id(x)] = x
            return self._replacements.get(id(x), x)

        args, kwargs = private.tree_map_only(Tensor, replace, (args, kwargs or {}))
        result = func(*args, **kwargs)
        self._own.update((id(x), x) for x in private.tree_leaves(result) if isinstance(x, Tensor))
        return result


def scan(
    step: Step, inputs: Sequence[Tensor], state: Sequence[Tensor], keep: Tensor, reset: Tensor, reverse: bool
) -> tuple[Tensor, list[Tensor]]:
    """The arguments and results are those of `cells.loop.loop`."""
    shapes, dtypes = [[int(size) for size in x.shape[2:]] for x in inputs], [x.dtype for x in inputs]
    widths, input_widths = [int(x.shape[1]) for x in state], [torch.Size(shape).numel() for shape in shapes]
    # The loop takes one tensor of inputs and one of the state, so each has its parts side by side.
    wide = torch.promote_types(state[0].dtype, torch.float32)
    rows = torch.cat([(x.flatten(2) if x.dim() > 2 else x.unsqueeze(2)).to(wide) for x in inputs], 2).transpose(0, 1)
    keep, reset, initial = keep.t(), (reset & keep).t(), torch.cat(list(state), 1)
    if reverse:
        # The state is cleared at the next kept step after one with a reset.
        rows, keep, reset = rows.flip(0), keep.flip(0), reset.flip(0)
        kept_before = keep.long().cumsum(0) - keep.long()
        by_rank = torch.zeros_like(kept_before).scatter_add(0, kept_before, reset.long())
        reset = keep & (kept_before > 0) & (by_rank.gather(0, (kept_before - 1).clamp(min=0)) > 0)
    rows, flags = tracing.dense(rows), torch.stack([keep, reset], 2)

    def advance(state: Tensor, row: Tensor, flags: Tensor) -> Tensor:
        starts = accumulate(input_widths, initial=0)
        parts = [row[:, start : start + width] for start, width in zip(starts, input_widths, strict=False)]
        current = [x.reshape(-1, *shape).to(dtype) for x, shape, dtype in zip(parts, shapes, dtypes, strict=True)]
        after = torch.cat(step(current, state.masked_fill(flags[:, 1:], 0.0).split(widths, 1)), 1)
        return torch.where(flags[:, :1], after.to(state.dtype), state)

    example = initial, rows[0], flags[0]
    with private.tracing_paused(), _Substituting(example) as finder:
        advance(*example)
    constants = list(finder.outside.values()) or [initial]

    def body(state: Tensor, row: Tensor, flags: Tensor, given: list[Tensor]) -> Tensor:
        with _Substituting((), constants, given):
            return advance(state, row, flags)

    if tracing.exporter() == "jit":
        with private.tracing_paused():
            # Tracing keeps the arguments apart only if they are different objects.
            body = torch.jit.trace(body, (*example, [x.detach() for x in constants]), check_trace=False)
    last, history = time_loop(body, initial, rows, flags, constants)
    outputs = torch.where(keep.unsqueeze(2), history[:, :, : widths[0]], 0.0)
    return tracing.dense((outputs.flip(0) if reverse else outputs).transpose(0, 1)), list(last.split(widths, 1))
