"""What the episodic memory's kernels share: their plan, and the tensors in which a story's phases meet.

A program takes one story, and a phase hands its results to the next through memory, with a barrier between them.
In every `Sequences` here a run is a pass. Vectors and scalars are float32, in the named slots below.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastmc._kernels import linear, scan_steps
from fastmc._kernels.scan_steps import Samples
from fastmc._kernels.sequences import (
    Rows,
    Sequences,
    from_block,
    load,
    load_entries,
    steps_of,
    steps_to_run,
    store,
    store_entries,
    without_padding,
)

# The vectors of a pass. The first three are DMN+'s input to its update, and the rest are the DMN's alone.
MEMORY = tl.constexpr(0)  # before the pass
EPISODE = tl.constexpr(1)
QUESTION = tl.constexpr(2)
MEMORY_KEY = tl.constexpr(3)  # bilinear @ memory
QUESTION_KEY = tl.constexpr(4)
UPDATE_RECORD = tl.constexpr(5)  # the five blocks of a GRU cell's record

# The scalars of a fact in a pass.
SCORE = tl.constexpr(0)
GATE = tl.constexpr(1)
QUESTION_MATCH = tl.constexpr(2)  # fact . key
MEMORY_MATCH = tl.constexpr(3)

# A story's share, in a pass, of gradients that are sums over its facts. The keys' keep their slots from above.
GATE_BIAS = tl.constexpr(0)
OUT_WEIGHT = tl.constexpr(1)
OUT_BIAS = tl.constexpr(2)  # repeated in every column
MATCH_WEIGHTS = tl.constexpr(5)  # two slots: the gate weight's last two columns
UPDATE = tl.constexpr(7)  # of the update's projections: the four blocks of a GRU cell, or one before the ReLU


class Plan(NamedTuple):
    """What an episodic memory kernel is compiled for."""

    size: int  # H
    original: bool  # the DMN, and not DMN+
    loop: scan_steps.Plan  # also for the products of a vector with a weight
    scores: linear.Plan  # for the product of one block of features with the gate's weight


class Layers(NamedTuple):
    """The parameters, but for those of the episode's GRU. `calls.EpisodicMemory` gives their shapes."""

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
    """What forward works out in each pass, and backward reads."""

    vectors: Sequences  # [P+1,B,1,slots * H]. The last run holds the last memory alone.
    scalars: Sequences  # [P,B,T,slots]
    hidden: Sequences | None  # [P,B,T,H], the gate's hidden layer, in the facts' dtype; None with no backward


class Gradients(NamedTuple):
    """What backward works out on its way."""

    carried: Sequences  # [B,1,3H], the gradients so far of the MEMORY, the EPISODE and the QUESTION
    vectors: Sequences  # [P,B,1,slots * H]
    gates: Sequences  # [P,B,T,1]
    hidden: Sequences  # [P,B,T,H], from before the tanh, in the facts' dtype
    facts: Sequences  # [B,T,H], through the features of all passes so far


@triton.jit
def own_story(mask: tl.tensor, length: tl.tensor) -> Samples:
    story, yes = tl.program_id(0).to(tl.int64), tl.full((), 1, tl.int1)
    return Samples(0, story, yes, length, steps_to_run(mask, story, yes, length), ~yes)


@triton.jit
def in_pass(story: Samples, run: tl.tensor) -> Samples:
    return Samples(run, story.indices, story.exists, story.length, story.end, story.reverse)


@triton.jit
def vector_row(story: Samples) -> Rows:
    return Rows(story.run, story.indices, 0, story.exists)


@triton.jit
def kept_facts(story: Samples, mask: tl.tensor, first: tl.tensor, COUNT: tl.constexpr) -> Rows:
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
    tl.debug_barrier()  # A vector has fewer elements than the program has threads, so several threads load each.
    store_vector(x, story, slot, columns, SIZE, total)


@triton.jit
def load_scalars(x: Sequences, rows: Rows, slot: tl.tensor) -> tl.tensor:
    return load_entries(from_block(x, slot, 1), rows)


@triton.jit
def store_scalars(x: Sequences, rows: Rows, slot: tl.tensor, entries: tl.tensor) -> None:
    store_entries(from_block(x, slot, 1), rows, entries)


@triton.jit
def load_parameter(start: tl.tensor, columns: tl.tensor, SIZE: tl.constexpr, STRIDE: tl.constexpr = 1) -> tl.tensor:
    """Float32 [1,C]."""
    return tl.load(start + columns * STRIDE, columns < SIZE, other=0.0).to(tl.float32)
