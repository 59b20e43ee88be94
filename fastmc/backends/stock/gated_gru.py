"""The gated GRU as a Python loop over the steps, after one matrix product that projects the inputs of all of them."""

from torch import Tensor

from fastmc import cells
from fastmc.backends.calls import GatedGRU
from fastmc.backends.packed import run_padded
from fastmc.backends.stock.dtypes import in_one_dtype
from fastmc.backends.stock.padding import flags, zeroed
from fastmc.cells.loop import run_cell


def gated_gru(call: GatedGRU) -> list[Tensor]:
    if call.packed_batch:
        return run_padded(gated_gru, call)
    call, keep = in_one_dtype(call), flags(call.mask, call.input, "gated_gru: mask")
    rows = None if keep is None else keep.unsqueeze(2)
    h0 = call.input.new_zeros((call.input.shape[0], call.weight_hh.shape[1])) if call.h0 is None else call.h0
    # A gate of zero leaves the state alone, so the loop needs no mask.
    input, gate = zeroed(call.input, rows), zeroed(call.gate, keep)
    states, [last] = run_cell(cells.named(call.mode), call.weights, input, [h0], gate=gate)
    return [last, zeroed(states, rows)] if call.return_states else [last]
