"""The kernels of the gated GRU, the GRU and the LSTM: one time loop, with the cells of `cells.py`.

    forward, at each kept step:   x = input @ W_ih.T + b_ih;  u = h @ W_hh.T + b_hh;  state = cell(x, u, state)
    backward, in reverse order:   dstate, dx, du = cell'(record, dstate + doutput);  dh += du @ W_hh

Samples never interact, and neither do directions. So a program takes one direction of one sample, or of a tile of
samples, through all its steps, and no program waits for another. It stops at the last step that its samples keep.

x needs no state, so it is worked out for all steps before the loop: by the same program if the input is narrow,
and otherwise by `linear.project`. The gradients of the input and the weights follow from dx and du after the loop.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fastmc._kernels import linear, scan_steps
from fastmc._kernels.linear import Projection, project_tile
from fastmc._kernels.scan_resident import resident_backward, resident_forward
from fastmc._kernels.scan_steps import Backward, Forward, Samples, Scan, clear_padding
from fastmc._kernels.scan_streamed import streamed_backward, streamed_forward
from fastmc._kernels.sequences import Sequences, steps_of, steps_to_run, without_padding
from fastmc._kernels.tiles import split_index


class Plan(NamedTuple):
    loop: scan_steps.Plan
    projection: linear.Plan | None  # None unless the program projects its own input


@triton.jit
def loop_forward(scan: Scan, io: Forward, samples: Samples, PLAN: tl.constexpr) -> None:
    clear_padding(io.states, samples, PLAN.size, PLAN)
    if PLAN.streamed:
        streamed_forward(scan, io, samples, PLAN)
    else:
        resident_forward(scan, io, samples, PLAN)


@triton.jit
def loop_backward(scan: Scan, grads: Backward, samples: Samples, PLAN: tl.constexpr) -> None:
    clear_padding(grads.gate, samples, 1, PLAN)
    if PLAN.streamed:
        streamed_backward(scan, grads, samples, PLAN)
    else:
        resident_backward(scan, grads, samples, PLAN)


@triton.jit
def _own_samples(mask: tl.tensor, batch: tl.tensor, length: tl.tensor, PLAN: tl.constexpr) -> Samples:
    direction, tile = split_index(tl.program_id(0), tl.cdiv(batch, PLAN.rows))
    index = tile.to(tl.int64) * PLAN.rows
    if PLAN.rows > 1:
        index += tl.arange(0, PLAN.rows)[:, None]
    index, exists = tl.minimum(index, batch - 1), index < batch
    return Samples(direction, index, exists, length, steps_to_run(mask, index, exists, length), direction == 1)


@triton.jit
def _project_sample(
    projection: Projection, projected: Sequences, mask: tl.tensor, sample: Samples, PLAN: tl.constexpr
) -> None:
    for first_step in tl.range(0, sample.end, PLAN.rows, num_stages=1):
        rows = without_padding(
            steps_of(sample.run, sample.indices, first_step, sample.end, PLAN.rows), mask, sample.length
        )
        for first in tl.range(0, PLAN.outputs, PLAN.columns, num_stages=1):
            project_tile(projection, projected, rows, first, PLAN)
    tl.debug_barrier()


@triton.jit(do_not_specialize=["batch", "length"])
def scan_forward(scan: Scan, io: Forward, projection: Projection, batch: int, length: int, PLAN: tl.constexpr) -> None:
    LOOP: tl.constexpr = PLAN.loop
    samples = _own_samples(scan.mask, batch, length, LOOP)
    if PLAN.projection is not None:
        TILES: tl.constexpr = PLAN.projection
        _project_sample(projection, io.projected, scan.mask, samples, TILES)
    loop_forward(scan, io, samples, LOOP)


@triton.jit(do_not_specialize=["batch", "length"])
def scan_backward(scan: Scan, grads: Backward, batch: int, length: int, PLAN: tl.constexpr) -> None:
    LOOP: tl.constexpr = PLAN.loop
    loop_backward(scan, grads, _own_samples(scan.mask, batch, length, LOOP), LOOP)
