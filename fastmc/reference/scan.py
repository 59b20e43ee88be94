"""A traced cell's graph, run by the plain time loop."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastmc.backends.calls import Scan
from fastmc.cells.loop import loop
from fastmc.cells.traced import evaluating
from fastmc.cells.traced.graph import parsed
from fastmc.reference.masks import kept


def scan(call: Scan) -> list[Tensor]:
    graph, positions = parsed(call.program), call.state.new_empty((call.state.shape[0], call.steps))
    keep = kept(call.mask, positions, "scan: mask")
    inputs = [torch.where(keep.unsqueeze(2), x, 0) for x in call.operands if x.dim() == 3]

    def step(current: Sequence[Tensor], state: list[Tensor]) -> list[Tensor]:
        remaining = iter(current[1:])
        return [evaluating.step(graph, [next(remaining) if x.dim() == 3 else x for x in call.operands], state[0])]

    states, [last] = loop(step, [positions, *inputs], [call.state], keep, call.reset, call.reverse)
    return [states[:, :, : graph.output_width].contiguous(), last]
