"""A GRU or LSTM on torch's own kernels: cuDNN on a GPU, and oneDNN or plain matrix products on a CPU.

Those kernels know neither masks nor resets. A call with either is cut into pieces, each a run of one sample's kept
steps between resets, and the pieces run as one packed batch.

A state is the list [h], or [h, c] for an LSTM. Each tensor is [layers * directions, B, *].
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastmc import cells, reference
from fastmc.backends.calls import Recurrent
from fastmc.backends.stock.dtypes import in_one_dtype
from fastmc.reference.masks import kept


def run_kernel(call: Recurrent, input: Tensor, sizes: Tensor | None, state: list[Tensor]) -> list[Tensor]:
    """Return the output and the final state's tensors. With `sizes`, the input is the rows of a PackedSequence."""
    kernel: Any = cells.named(call.cell).torch_kernel
    options = call.bias, call.layers, call.dropout, call.is_training, call.bidirectional
    initial = state if len(state) > 1 else state[0]
    if sizes is None:
        return list(kernel(input, initial, call.weights, *options, call.batch_first))
    return list(kernel(input, sizes, initial, call.weights, *options))


def initial_state(call: Recurrent, batch: Any) -> list[Tensor]:
    """Return the call's initial state, or zeros. Under `torch.jit.trace`, `batch` is a tensor and not an integer."""
    return [
        call.input.new_zeros((call.layers * call.directions, batch, int(width)))
        if x is None
        else x.to(call.input.dtype).contiguous()
        for x, width in zip((call.h0, call.c0), call.state_widths, strict=False)
    ]


class _Pieces(NamedTuple):
    """The indices that turn a padded batch into a packed batch of pieces, and back.

    With N directions and B samples, `initial` and `final` index states whose directions and samples are flattened into
    one dimension.
    """

    batch_sizes: Tensor  # on the CPU, where torch wants them
    rows: Tensor  # for each packed row, its index in the input's first two dimensions, flattened
    initial: Tensor  # [N * pieces]: each piece's initial state, as an index into [the N * B given states; zeros]
    final: Tensor  # [N * B]: each sample's final state, as an index into [the pieces' final states; the given states]


def _pieces(call: Recurrent, batch: int, steps: int) -> _Pieces:
    """Compute the indices on the CPU. This waits for a GPU only if `mask` or `reset` is on it."""
    mask = None if call.mask is None else call.mask.cpu()
    if mask is not None and mask.dim() == 1 and not call.input.is_cpu:
        mask = mask.clamp(0, steps)  # Every GPU backend clamps bad lengths instead of raising.
    keep = kept(mask, torch.empty((batch, steps, 0), device="cpu"), f"{call.cell.upper()}: mask").numpy()
    # NumPy takes a fraction of torch's time on arrays this small.
    sample, position = keep.nonzero()  # one entry for each kept step
    is_first = np.diff(sample, prepend=-1) > 0
    is_reset = np.zeros_like(is_first) if call.reset is None else call.reset.cpu().numpy()[sample, position]
    [starts] = (is_first | is_reset).nonzero()
    lengths, count = np.diff(starts, append=len(sample)), len(starts)
    rank = np.argsort(np.argsort(-lengths, kind="stable"))  # each piece's place in the batch, longest first
    step = np.arange(len(sample)) - starts.repeat(lengths)  # each kept step's position within its piece
    batch_sizes = np.bincount(step)
    rows = np.empty_like(sample)
    rows[(batch_sizes.cumsum() - batch_sizes)[step] + rank.repeat(lengths)] = (
        sample * steps + position if call.batch_first else position * batch + sample
    )

    piece_sample, opens_sample = sample[starts], is_first[starts]
    closes_sample = np.roll(opens_sample, -1)
    # For each direction: the pieces that take the initial state, and those that give the final one.
    ends = [(opens_sample & ~is_reset[starts], closes_sample)]
    if call.bidirectional:
        ends.append((closes_sample, opens_sample))
    initial = np.full((len(ends), count), len(ends) * batch)
    final = np.arange(len(ends) * batch).reshape(len(ends), batch) + len(ends) * count
    for direction, (takes_initial, gives_final) in enumerate(ends):
        initial[direction, rank[takes_initial]] = direction * batch + piece_sample[takes_initial]
        final[direction, piece_sample[gives_final]] = direction * count + rank[gives_final]

    indices = torch.from_numpy(np.concatenate([rows, initial.ravel(), final.ravel()]))
    if call.input.is_cuda:
        indices = indices.pin_memory()  # A copy from pageable memory may wait for the stream.
    indices = indices.to(call.input.device, non_blocking=call.input.is_cuda)
    return _Pieces(torch.from_numpy(batch_sizes), *indices.split([rows.size, initial.size, final.size]))


def _run_in_pieces(call: Recurrent, batch: int, steps: int) -> list[Tensor]:
    """One gather packs the kept steps, and one scatter puts their states back."""
    pieces, rows, initial = _pieces(call, batch, steps), call.input.flatten(0, 1), initial_state(call, batch)
    state_count, directions = len(initial[0]), call.directions
    count = len(pieces.initial) // directions

    def gather_states(index: Tensor, samples: int, *sources: Tensor) -> Tensor:
        """Concatenate the states in `sources`, and select from them by `index` within each layer."""
        width = sources[0].shape[2]
        by_layer = [
            x.to(sources[0].dtype).reshape(call.layers, x.numel() // (call.layers * width), width) for x in sources
        ]
        return torch.cat(by_layer, 1).index_select(1, index).view(state_count, samples, width)

    if count == 0:
        # Torch refuses an empty input. One step whose results are dropped gives every input a gradient of zeros.
        dummy_step = F.pad(rows[:0], (0, 0, 0, 1)), torch.ones(1, dtype=torch.int64, device="cpu")
        output, *final = run_kernel(call, *dummy_step, [F.pad(x[:, :0], (0, 0, 0, 1)) for x in initial])
        output, final = output[:0], [x[:, :0] for x in final]
    else:
        if call.h0 is None and call.c0 is None:
            start = initial_state(call, count)
        else:
            start = [
                gather_states(pieces.initial, count, x, x.new_zeros((call.layers, 1, x.shape[2]))) for x in initial
            ]
        output, *final = run_kernel(call, rows.index_select(0, pieces.rows), pieces.batch_sizes, start)
    states = output.new_zeros((len(rows), output.shape[1])).index_copy_(0, pieces.rows, output)
    final = [gather_states(pieces.final, batch, new, old) for new, old in zip(final, initial, strict=True)]
    return [states.view(*call.input.shape[:2], output.shape[1]), *final]


def _is_captured(x: Tensor | None) -> bool:
    return x is not None and x.is_cuda and torch.cuda.is_current_stream_capturing()


def recurrent(call: Recurrent) -> list[Tensor]:
    """Run a stack under the caller's autocast, which lets cuDNN keep the weights in one buffer."""
    dtype, steps = call.input.dtype, call.input.shape[1 if call.batch_first else 0]
    if not torch.is_autocast_enabled(call.input.device.type):
        call = in_one_dtype(call)
    if call.packed_batch or (call.mask is None and call.reset is None and steps > 0):
        results = run_kernel(call, call.input, call.batch_sizes, initial_state(call, call.batch))
    elif torch.compiler.is_compiling() and (call.input.is_cpu or torch.compiler.is_exporting()):
        results = reference.recurrent(call)  # Packing depends on the mask's values, which a compiled graph cannot read.
    elif _is_captured(call.mask) or _is_captured(call.reset):
        results = reference.recurrent(call)  # Nor can a CUDA graph.
    else:
        # cuDNN has a backward pass only in training mode, whereas our kernels have one in either.
        results = _run_in_pieces(
            call._replace(is_training=call.is_training or torch.is_grad_enabled()), call.batch, steps
        )
    return [y.to(dtype) for y in results]
