"""Exporting all the layers of a GRU or LSTM.

Torch's kernels and ONNX's operators take lengths, but they take neither a mask with holes nor an empty sample. So each
sample's kept steps are first moved to its front, and the states are moved back at the end. An empty sample runs for one
step, whose results are discarded.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from fastmc import cells, tracing
from fastmc.backends.calls import Recurrent
from fastmc.backends.stock.dtypes import in_one_dtype
from fastmc.backends.stock.recurrent import initial_state, run_kernel
from fastmc.exporting.layers import Direction, Layer, as_loop, as_onnx_operator
from fastmc.reference.masks import kept


def recurrent(call: Recurrent) -> list[Tensor]:
    call = in_one_dtype(call)
    if call.batch_sizes is not None:
        # ONNX has no packed sequences. The exporter removes the packing if it sees exactly what torch's modules call.
        return run_kernel(call, call.input, call.batch_sizes, initial_state(call, call.batch_sizes[0]))

    def time_major(x: Tensor) -> Tensor:
        """Convert from the caller's layout to [T,B,...], or back."""
        return x.transpose(0, 1) if call.batch_first else x

    def with_torchs_strides(x: Tensor) -> Tensor:
        """A trace has strides, and ONNX has none."""
        is_wanted = call.batch_first and call.time_major and not torch.onnx.is_in_onnx_export()
        return x.transpose(0, 1).contiguous().transpose(0, 1) if is_wanted else tracing.dense(x)

    input = time_major(call.input)
    initial, reset = initial_state(call, input.shape[1]), None if call.reset is None else call.reset.t()
    if call.mask is None:
        states, *final = _run(call, input, None, reset, initial)
        return [with_torchs_strides(time_major(states)), *final]

    keep = kept(call.mask.to(input.device), input.transpose(0, 1), f"{call.cell.upper()}: mask").t()  # [T,B]
    steps = torch.arange(input.shape[0], device=input.device).unsqueeze(1).expand_as(keep)
    samples = torch.arange(input.shape[1], device=input.device)
    counts, lengths = keep.long().cumsum(0), keep.sum(0)
    reset = None if reset is None else reset & keep
    if call.mask.dim() == 2:
        # `source` lists each sample's kept steps in order, followed by its masked steps.
        source = steps.scatter(0, torch.where(keep, counts - 1, lengths + steps - counts), steps)
        source_rows = samples * input.shape[0] + source if call.batch_first else source * input.shape[1] + samples
        input = F.embedding(source_rows, _rows(call.input))
        reset = None if reset is None else reset.gather(0, source)

    states, *final = _run(call, input, lengths.clamp(min=1), reset, initial)
    # One gather moves the states back and gives them the caller's layout. The padding reads row 0, which is zeros.
    rows = torch.where(keep, (counts - 1) * input.shape[1] + samples + 1, 0)
    output = F.embedding(time_major(rows), torch.cat([states.new_zeros((1, int(states.shape[2]))), _rows(states)]))
    non_empty = (lengths > 0).unsqueeze(1)
    return [output, *(torch.where(non_empty, new, old) for new, old in zip(final, initial, strict=True))]


def _rows(x: Tensor) -> Tensor:
    """`x` [*,*,width] as a matrix of rows.

    The width is recorded as a constant, which lets the exporter infer shapes after a packed layer when `dynamo=False`.
    """
    return tracing.dense(x).view(-1, int(x.shape[2]))


def _run(
    call: Recurrent, input: Tensor, lengths: Tensor | None, reset: Tensor | None, state: list[Tensor]
) -> list[Tensor]:
    """Run the whole stack. The arguments and outputs are as described in `Layer`."""
    has_operator = not call.proj_size and cells.named(call.cell).onnx is not None
    if reset is not None or (not has_operator and torch.onnx.is_in_onnx_export()):
        return _run_in_layers(as_loop, call, input, lengths, reset, state)
    if tracing.exporter() == "onnx" or (lengths is not None and torch.onnx.is_in_onnx_export()):
        return _run_in_layers(as_onnx_operator, call, input, lengths, None, state)

    # Under `dynamo=False`, torch's kernels become ONNX's operators too.
    if lengths is None:
        return run_kernel(call._replace(batch_first=False), input, None, state)
    packed = pack_padded_sequence(input, lengths.cpu(), enforce_sorted=False)
    assert packed.sorted_indices is not None
    assert packed.unsorted_indices is not None
    start = [x.index_select(1, packed.sorted_indices) for x in state]
    rows, *final = run_kernel(call, packed.data, packed.batch_sizes, start)
    states = pad_packed_sequence(packed._replace(data=rows))[0]
    return [states, *(x.index_select(1, packed.unsorted_indices) for x in final)]


def _run_in_layers(
    run: Callable[[Layer], list[Tensor]],
    call: Recurrent,
    input: Tensor,
    lengths: Tensor | None,
    reset: Tensor | None,
    state: list[Tensor],
) -> list[Tensor]:
    def direction(layer: int, index: int) -> Direction:
        (weight_ih, weight_hh, *given), weight_hr = call.cell_weights(layer, index)
        biases = [weight_hh.new_zeros(int(weight_hh.shape[0])) if x is None else x for x in given]
        return Direction(weight_ih, weight_hh, biases[0], biases[1], weight_hr)

    finals, count = [], call.directions
    for layer in range(call.layers):
        if layer > 0 and call.dropout > 0:
            input = F.dropout(input, call.dropout)
        layer_state = [x[layer * count : (layer + 1) * count] for x in state]
        directions = [direction(layer, index) for index in range(count)]
        input, *final = run(Layer(cells.named(call.cell), input, lengths, reset, layer_state, directions))
        finals.append(final)
    return [input, *(torch.cat(parts) for parts in zip(*finals, strict=True))]
