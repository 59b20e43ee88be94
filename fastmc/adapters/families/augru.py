"""The adapter for torch-rechub's `AUGRU`.

That module computes its own attention scores, `softmax(input @ Wa @ item)`, and uses them as the gates of a gated GRU.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fastmc import tracing
from fastmc.adapters.adapter import Arguments, OutsideAdapter
from fastmc.adapters.families.shapes import has_shape, shape_at
from fastmc.adapters.probe.inputs import BATCH, ProbeInputs
from fastmc.ops.gated_gru import gated_gru


class _AUGRU(OutsideAdapter):
    name = "torch-rechub AUGRU"
    class_names = ("AUGRU",)
    arity = 3

    def recognises(self, module: Any) -> bool:
        paths = [f"augru_cell.{kind}{block}" for kind in "WUb" for block in "ruh"]
        return len(shape_at(module, "Wa")) == 2 and all(shape_at(module, path) for path in paths)

    def probe_calls(self, module: Any, probe: ProbeInputs) -> Iterator[Arguments]:
        inputs = probe.sequences(module.Wa.shape[0]), probe.states(BATCH, module.Wa.shape[1])
        yield inputs
        yield *inputs, probe.mask(probe.steps)

    def covers(self, module: Any, args: Arguments) -> bool:
        input, item, mask = args
        if not has_shape(input, None, None, None) or not has_shape(item, input.shape[0], module.Wa.shape[1]):
            return False
        if mask is None:
            return True
        if not has_shape(mask, *input.shape[:2]) or mask.dtype != torch.bool:
            return False
        # A batch with an empty history falls back on the original. The probe cannot check that case, because the
        # original cannot differentiate it. This test synchronises a GPU, but the original has the same test.
        return tracing.is_recording() or bool(mask.any(1).all())

    def run(self, module: Any, args: Arguments) -> tuple[Tensor, Tensor]:
        (input, item, mask), cell = args, module.augru_cell
        # `Wa` is applied to the item, which has one row for each sample, and not to the history's row for each step.
        scores = torch.bmm((item @ module.Wa.T).unsqueeze(1), input.transpose(1, 2)).squeeze(1)
        if mask is not None and tracing.is_recording():
            # A recorded graph cannot fall back for an empty history, so it imitates the original: such a history gets
            # uniform attention, and in the others the padding is hidden only by its gates of zero.
            scores, mask = torch.where(mask, scores, torch.finfo(scores.dtype).min), None
        elif mask is not None:
            scores = torch.where(mask, scores, -torch.inf)
        weight_ih = torch.cat([cell.Wr.T, cell.Wu.T, cell.Wh.T])
        weight_hh = torch.cat([cell.Ur.T, cell.Uu.T, cell.Uh.T])
        bias = torch.cat([cell.br, cell.bu, cell.bh], -1).flatten()
        states, last = gated_gru(
            input, scores.softmax(1), weight_ih, weight_hh, bias, mask=mask, mode="augru", return_states=True
        )
        states = states if mask is None else _forward_filled(states, mask)
        # Under autocast, the original's state stays in the weights' dtype.
        return states.to(bias.dtype), last.to(bias.dtype)


def _forward_filled(states: Tensor, mask: Tensor) -> Tensor:
    """Fill each padded step with the state of the last kept step before it, as the original does.

    Leading padding stays zero.
    """
    batch, steps, _ = states.shape
    rows = torch.arange(batch * steps, device=states.device).view(batch, steps)
    latest = torch.where(mask, rows, rows[:, :1]).cummax(1).values
    return states.flatten(0, 1).index_select(0, latest.flatten()).view(states.shape)


ADAPTERS = (_AUGRU(),)
