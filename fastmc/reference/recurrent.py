"""The recurrences: a stack of layers in one direction or both, and the gated GRU. `fastmc.cells` has the formulas."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmc import cells
from fastmc.backends.calls import GatedGRU, Recurrent
from fastmc.cells.loop import run_cell
from fastmc.reference.masks import kept


def recurrent(call: Recurrent) -> list[Tensor]:
    cell, x = cells.named(call.cell), call.input if call.batch_first else call.input.transpose(0, 1)
    keep = kept(None if call.mask is None else call.mask.to(x.device), x, f"{cell.name.upper()}: mask")
    x, initial, finals = (
        torch.where(keep.unsqueeze(2), x, 0),
        list(zip((call.h0, call.c0), call.state_widths, strict=False)),
        [],
    )
    for layer in range(call.layers):
        x, histories = F.dropout(x, call.dropout) if layer and call.dropout else x, []
        for direction in range(call.directions):
            index, (weights, weight_hr) = layer * call.directions + direction, call.cell_weights(layer, direction)
            state = [x.new_zeros((x.shape[0], width)) if start is None else start[index] for start, width in initial]
            history, state = run_cell(
                cell, weights, x, state, weight_hr=weight_hr, keep=keep, reset=call.reset, reverse=direction == 1
            )
            histories.append(history)
            finals.append(state)
        x = torch.cat(histories, 2)
    if call.time_major or not call.batch_first:
        x = x.transpose(0, 1).contiguous()
        x = x.transpose(0, 1) if call.batch_first else x
    return [x, *(torch.stack(parts) for parts in zip(*finals, strict=True))]


def gated_gru(call: GatedGRU) -> list[Tensor]:
    keep = kept(call.mask, call.input, "gated_gru: mask")
    input, gate = torch.where(keep.unsqueeze(2), call.input, 0), torch.where(keep, call.gate, 0)
    h0 = input.new_zeros((input.shape[0], call.weight_hh.shape[1])) if call.h0 is None else call.h0
    states, [last] = run_cell(cells.named(call.mode), call.weights, input, [h0], gate=gate, keep=keep)
    return [last, states] if call.return_states else [last]
