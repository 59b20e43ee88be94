"""The kernels of the gated GRU, the GRU and the LSTM: one time loop, which runs the cells of `cells.py`.

    forward, at each kept step:   x = input @ W_ih.T + b_ih;  u = h @ W_hh.T + b_hh;  state = cell(x, u, state)
    backward, in reverse order:   dstate, dx, du = cell_backward(activations, dstate + doutput);  dh += du @ W_hh
    after backward's loop:        dinput = dx @ W_ih;  dW_ih = dx.T @ input;  dW_hh = du.T @ h

Samples never interact, and neither do directions. So a program takes one direction of one sample, or of a tile of
samples, through all its steps, and no program waits for another. It stops after the last step that its samples keep.
The loop has two implementations, in `scan_resident.py` and `scan_streamed.py`.

x does not depend on the state, so it is computed for all steps before the loop: by the same program if the input is
narrow, and otherwise by `linear.project`. The last line above belongs to `linear.py` and `weight_gradient.py`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fastmc._kernels import linear, scan_steps
from fastmc._kernels.linear import Projection, project_tile
from fastmc._kernels.scan_resident import resident_backward, resident_forward
from fastmc._kernels.scan_steps import BackwardArgs, ForwardArgs, Samples, ScanArgs, clear_padding
from fastmc._kernels.scan_streamed import streamed_backward, streamed_forward
from fastmc._kernels.sequences import Sequences, steps_of, steps_to_run, without_padding
from fastmc._kernels.tiles import split_index


class Meta(NamedTuple):
    loop: scan_steps.Meta
    projection: linear.Meta | None  # None unless the program projects its own input


@triton.jit
def loop_forward(scan: ScanArgs, io: ForwardArgs, samples: Samples, META: tl.constexpr) -> None:
    clear_padding(io.states, samples, META.size, META)
    if META.streamed:
        streamed_forward(scan, io, samples, META)
    else:
        resident_forward(scan, io, samples, META)


@triton.jit
def loop_backward(scan: ScanArgs, grads: BackwardArgs, samples: Samples, META: tl.constexpr) -> None:
    clear_padding(grads.gate, samples, 1, META)
    if META.streamed:
        streamed_backward(scan, grads, samples, META)
    else:
        resident_backward(scan, grads, samples, META)


@triton.jit
def _program_samples(mask: tl.tensor, batch: tl.tensor, length: tl.tensor, META: tl.constexpr) -> Samples:
    """This program's direction and samples. Indices past the batch are clamped, and marked as not existing."""
    direction, tile = split_index(tl.program_id(0), tl.cdiv(batch, META.rows))
    index = tile.to(tl.int64) * META.rows
    if META.rows > 1:
        index += tl.arange(0, META.rows)[:, None]
    index, exists = tl.minimum(index, batch - 1), index < batch
    return Samples(direction, index, exists, length, steps_to_run(mask, index, exists, length), direction == 1)


@triton.jit
def _project_sample(
    projection: Projection, projected: Sequences, mask: tl.tensor, sample: Samples, META: tl.constexpr
) -> None:
    """Compute x for all the kept steps of one sample."""
    for first_step in tl.range(0, sample.end, META.rows, num_stages=1):
        rows = without_padding(
            steps_of(sample.run, sample.indices, first_step, sample.end, META.rows), mask, sample.length
        )
        for first in tl.range(0, META.outputs, META.columns, num_stages=1):
            project_tile(projection, projected, rows, first, META)
    tl.debug_barrier()


@triton.jit(do_not_specialize=["batch", "length"])
def scan_forward(
    scan: ScanArgs, io: ForwardArgs, projection: Projection, batch: int, length: int, META: tl.constexpr
) -> None:
    LOOP: tl.constexpr = META.loop
    samples = _program_samples(scan.mask, batch, length, LOOP)
    if META.projection is not None:
        TILES: tl.constexpr = META.projection
        _project_sample(projection, io.projected, scan.mask, samples, TILES)
    loop_forward(scan, io, samples, LOOP)


@triton.jit(do_not_specialize=["batch", "length"])
def scan_backward(scan: ScanArgs, grads: BackwardArgs, batch: int, length: int, META: tl.constexpr) -> None:
    LOOP: tl.constexpr = META.loop
    loop_backward(scan, grads, _program_samples(scan.mask, batch, length, LOOP), LOOP)
