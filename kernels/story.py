"""The compile-time parameters and intermediate tensors that the episodic memory's kernels share.

A program takes one story, which is one sample's facts. Each phase of a pass hands its results to the next through
global memory, with a barrier between them. In every `Sequences` here, a run is a pass, and P is the number of passes.
Vectors and scalars are float32, and lie side by side in a row, in the slots that are numbered below.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastmc._kernels import linear, scan_steps
from fastmc._kernels.scan_steps import Samples, one_sample
from fastmc._kernels.sequences import (
    Rows,
    Sequences,
    from_block,
    load,
    load_per_row,
    steps_of,
    store,
    store_per_row,
    without_padding,
)

# The slots of `Passes.vectors`. The first three are the input of DMN+'s update. Only the DMN has the others.
MEMORY = tl.constexpr(0)  # before the pass
EPISODE = tl.constexpr(1)
QUESTION = tl.constexpr(2)
MEMORY_KEY = tl.constexpr(3)  # bilinear @ memory
QUESTION_KEY = tl.constexpr(4)  # bilinear @ question
UPDATE_ACTIVATIONS = tl.constexpr(5)  # five slots: the saved activations of the update's GRU cell

# The slots of `Passes.scalars`, for each fact. Only the DMN has the last two.
SCORE = tl.constexpr(0)
GATE = tl.constexpr(1)
QUESTION_MATCH = tl.constexpr(2)  # fact . question key
MEMORY_MATCH = tl.constexpr(3)  # fact . memory key

# The slots of `Gradients.vectors`: what one pass over one story contributes to each gradient. Slots 3 and 4 hold the
# gradients of MEMORY_KEY and QUESTION_KEY.
GATE_BIAS = tl.constexpr(0)
OUT_WEIGHT = tl.constexpr(1)
OUT_BIAS = tl.constexpr(2)  # repeated in every column
MATCH_WEIGHTS = tl.constexpr(5)  # two slots: the gate weight's last two columns
UPDATE = tl.constexpr(7)  # the update's projections: four slots for the GRU cell, or one for the ReLU's input


class Meta(NamedTuple):
    """The compile-time parameters of an episodic memory kernel."""

    size: int  # H
    is_dmn: bool  # True for the DMN, False for DMN+
    loop: scan_steps.Meta  # for the GRU, and for every product of a vector with a weight
    scores: linear.Meta  # for the product of one block of features with the gate's weight


class Layers(NamedTuple):
    """All parameters except those of the episode's GRU. `calls.EpisodicMemory` gives their shapes."""

    gate_weight: Any
    gate_bias: Any
    out_weight: Any
    out_bias: Any
    bilinear: Any
    update_weight_ih: Any
    update_weight_hh: Any
    update_bias_ih: Any
    update_bias_hh: Any


class Passes(NamedTuple):
    """The intermediate results of each pass, which forward computes and saves for backward."""

    vectors: Sequences  # [P+1,B,1,slots * H]. The last run holds only the final memory.
    scalars: Sequences  # [P,B,T,slots]
    hidden: Sequences | None  # [P,B,T,H], the gate's hidden layer, in the facts' dtype; None in inference


class Terms(NamedTuple):
    """Parts of the gate's hidden layer, in float32, which forward computes once and uses many times."""

    of_facts: Sequences  # [B,T,H], of the features that depend on the fact but not on the memory
    of_probes: Sequences | None  # [B,1,2H], of the DMN's features m and q


class Gradients(NamedTuple):
    """The backward pass's intermediate gradients."""

    running: Sequences  # [B,1,3H], the running gradients of the MEMORY, EPISODE and QUESTION slots
    vectors: Sequences  # [P,B,1,slots * H]
    gates: Sequences  # [P,B,T,1]
    hidden: Sequences  # [P,B,T,H], of the hidden layer before its tanh, in the facts' dtype
    facts: Sequences  # [B,T,H], the running sum over the passes, through the features


@triton.jit
def program_story(mask: tl.tensor, length: tl.tensor) -> Samples:
    return one_sample(mask, length, tl.zeros((), tl.int1))


@triton.jit
def in_pass(story: Samples, run: tl.tensor) -> Samples:
    return Samples(run, story.indices, story.exists, story.length, story.end, story.reverse)


@triton.jit
def vector_row(story: Samples) -> Rows:
    """The single row that holds the story's vectors for its current pass."""
    return Rows(story.run, story.indices, 0, story.exists)


@triton.jit
def kept_facts(story: Samples, mask: tl.tensor, first: tl.tensor, COUNT: tl.constexpr) -> Rows:
    """COUNT facts from `first` on, of which the kept ones are valid."""
    return without_padding(steps_of(story.run, story.indices, first, story.end, COUNT), mask, story.length)


@triton.jit
def load_vector(x: Sequences, story: Samples, slot: tl.tensor, columns: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return load(from_block(x, slot, SIZE), vector_row(story), columns, SIZE)


@triton.jit
def store_vector(
    x: Sequences, story: Samples, slot: tl.tensor, columns: tl.tensor, SIZE: tl.constexpr, tile: tl.tensor
) -> None:
    store(from_block(x, slot, SIZE), vector_row(story), columns, SIZE, tile)


@triton.jit
def add_to_vector(
    x: Sequences, story: Samples, slot: tl.tensor, columns: tl.tensor, SIZE: tl.constexpr, tile: tl.tensor
) -> None:
    total = load_vector(x, story, slot, columns, SIZE) + tile
    tl.debug_barrier()  # Several threads load each element, and all must do so before it is overwritten.
    store_vector(x, story, slot, columns, SIZE, total)


@triton.jit
def load_scalars(x: Sequences, rows: Rows, slot: tl.tensor) -> tl.tensor:
    return load_per_row(from_block(x, slot, 1), rows)


@triton.jit
def store_scalars(x: Sequences, rows: Rows, slot: tl.tensor, entries: tl.tensor) -> None:
    store_per_row(from_block(x, slot, 1), rows, entries)


@triton.jit
def load_parameter(start: tl.tensor, columns: tl.tensor, SIZE: tl.constexpr, STRIDE: tl.constexpr = 1) -> tl.tensor:
    """Load a float32 tile [1,C] of the vector at the address `start`."""
    return tl.load(start + columns * STRIDE, columns < SIZE, other=0.0).to(tl.float32)
