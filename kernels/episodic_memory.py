"""All the passes of the episodic memory in one kernel, and their gradients in another.

    m = q; then in each pass:                       in each pass, from the last:
        gate = gates(facts, q, m)                       dm, de, dq += update'(dm + dmemories)
        e = the gated GRU's last state                  dgate, dx, du = the gated GRU'(de)
        m = update(m, e, q)                             dfacts, dm, dq += gates'(dgate, dlogits)
                                                    and at the end, dq += dm

`gate_scores.py`, `scan.py` and `memory_update.py` give each line's formula. A story's passes depend on no other
story, so a program takes one story through all of them, and stops each at the story's last fact. A pass's
phases are not inlined. If they were, the compiler would keep the addresses of all in registers throughout, and the
GRU needs those for its weights.

What is the same in every pass, or is a sum over the stories, is left to kernels that the whole card shares: the GRU's
input projection before forward, and after backward the gradients of that projection's input and of the weights.
"""

import triton
import triton.language as tl

from fastmc._kernels.gate_scores import make_keys, open_gates, score_facts
from fastmc._kernels.gate_scores_backward import features_backward, keys_backward, output_layer_backward
from fastmc._kernels.memory_update import update_backward, update_memory
from fastmc._kernels.scan import loop_backward, loop_forward
from fastmc._kernels.scan_steps import Backward, Forward, Samples, Scan
from fastmc._kernels.sequences import Sequences, column_tile, load_float, store
from fastmc._kernels.story import (
    MEMORY,
    QUESTION,
    Gradients,
    Layers,
    Passes,
    in_pass,
    load_vector,
    own_story,
    store_vector,
    vector_row,
)


@triton.jit(noinline=True)
def _episode(scan: Scan, io: Forward, story: Samples, LOOP: tl.constexpr) -> None:
    loop_forward(scan, io, story, LOOP)
    tl.debug_barrier()


@triton.jit(noinline=True)
def _episode_backward(scan: Scan, grads: Backward, story: Samples, LOOP: tl.constexpr) -> None:
    loop_backward(scan, grads, story, LOOP)
    tl.debug_barrier()


@triton.jit(do_not_specialize=["count", "length"])
def memory_forward(
    facts: Sequences,
    question: Sequences,
    layers: Layers,
    passes: Passes,
    scan: Scan,
    episode: Forward,
    memories: Sequences,
    logits: Sequences,
    padding_score: float,
    count: int,
    length: int,
    PLAN: tl.constexpr,
) -> None:
    """`count` is the number of passes. `scan` finds its gates, and `episode` leaves its last state, in `passes`."""
    LOOP: tl.constexpr = PLAN.loop
    first_pass = own_story(scan.mask, length)
    for first in tl.range(0, PLAN.size, LOOP.columns, num_stages=1):
        columns = column_tile(first, LOOP.columns)
        asked = load_float(question, vector_row(first_pass), columns, PLAN.size)
        store_vector(passes.vectors, first_pass, MEMORY, columns, PLAN.size, asked)
        for run in range(0, count):
            store_vector(passes.vectors, in_pass(first_pass, run), QUESTION, columns, PLAN.size, asked)
    tl.debug_barrier()

    for run in tl.range(0, count, num_stages=1):
        story = in_pass(first_pass, run)
        if PLAN.original:
            make_keys(layers, passes.vectors, story, LOOP)
        score_facts(facts, scan.mask, layers, passes, story, PLAN)
        open_gates(passes.scalars, scan.mask, logits, padding_score, story, PLAN)
        _episode(scan, episode, story, LOOP)
        update_memory(layers, passes.vectors, memories, story, PLAN)


@triton.jit(do_not_specialize=["count", "length"])
def memory_backward(
    facts: Sequences,
    layers: Layers,
    passes: Passes,
    scan: Scan,
    episode_grads: Backward,
    memories_grad: Sequences,
    logits_grad: Sequences,
    grads: Gradients,
    question_grad: Sequences,
    count: int,
    length: int,
    PLAN: tl.constexpr,
) -> None:
    """`episode_grads` finds the gradient of the last state, and leaves those of the gates, in `grads`."""
    LOOP: tl.constexpr = PLAN.loop
    first_pass = own_story(scan.mask, length)
    for first in tl.range(0, PLAN.size, LOOP.columns, num_stages=1):
        store_vector(grads.carried, first_pass, MEMORY, column_tile(first, LOOP.columns), PLAN.size, 0.0)
        store_vector(grads.carried, first_pass, QUESTION, column_tile(first, LOOP.columns), PLAN.size, 0.0)
    tl.debug_barrier()

    for done in tl.range(0, count, num_stages=1):
        story = in_pass(first_pass, count - 1 - done)
        update_backward(layers, passes.vectors, memories_grad, grads, story, PLAN)
        _episode_backward(scan, episode_grads, story, LOOP)
        output_layer_backward(scan.mask, layers, passes, logits_grad, grads, story, PLAN)
        features_backward(facts, scan.mask, layers, passes, grads, story, done > 0, PLAN)
        if PLAN.original:
            keys_backward(layers, grads, story, LOOP)

    for first in tl.range(0, PLAN.size, LOOP.columns, num_stages=1):
        columns = column_tile(first, LOOP.columns)
        as_question = load_vector(grads.carried, first_pass, QUESTION, columns, PLAN.size)
        as_first_memory = load_vector(grads.carried, first_pass, MEMORY, columns, PLAN.size)
        store(question_grad, vector_row(first_pass), columns, PLAN.size, as_question + as_first_memory)
