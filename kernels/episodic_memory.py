"""All the passes of the episodic memory in one kernel, and their gradients in another.

A story is one sample's sequence of facts. With q for its question, m for the memory and e for the episode:

    m = q; then in each pass:                       in each pass, from the last:
        gate = gates(facts, q, m)                       dm, de, dq += update_backward(dm + dmemories)
        e = the gated GRU's final state                 dgate, dx, du = gated_gru_backward(de)
        m = update(m, e, q)                             dfacts, dm, dq += gates_backward(dgate, dlogits)
                                                    and at the end, dq += dm

`gate_scores.py`, `scan.py` and `memory_update.py` give the formulas of the three phases. Stories are independent, so a
program takes one story through all its passes, and stops each at the story's last kept fact. The phases are compiled
with `noinline`. If they were inlined, the compiler would hold the addresses of all of them in registers throughout, and
the GRU needs those registers for its weights.

Work that is the same in every pass, or is a sum over the stories, is left to kernels that use the whole GPU. These
compute the GRU's input projection before forward, and after backward the gradients of that projection's input and of
the weights.
"""

import triton
import triton.language as tl

from fastmc._kernels.gate_scores import make_keys, make_probe_terms, score_facts, scores_to_gates
from fastmc._kernels.gate_scores_backward import features_backward, keys_backward, output_layer_backward
from fastmc._kernels.memory_update import update_backward, update_memory
from fastmc._kernels.scan import loop_backward, loop_forward
from fastmc._kernels.scan_steps import BackwardArgs, ForwardArgs, Samples, ScanArgs
from fastmc._kernels.sequences import Sequences, column_tile, load_float, store
from fastmc._kernels.story import (
    MEMORY,
    QUESTION,
    Gradients,
    Layers,
    Passes,
    Terms,
    in_pass,
    load_vector,
    program_story,
    store_vector,
    vector_row,
)


@triton.jit(noinline=True)
def _episode(scan: ScanArgs, io: ForwardArgs, story: Samples, LOOP: tl.constexpr) -> None:
    loop_forward(scan, io, story, LOOP)
    tl.debug_barrier()


@triton.jit(noinline=True)
def _episode_backward(scan: ScanArgs, grads: BackwardArgs, story: Samples, LOOP: tl.constexpr) -> None:
    loop_backward(scan, grads, story, LOOP)
    tl.debug_barrier()


@triton.jit(do_not_specialize=["pass_count", "length"])
def memory_forward(
    facts: Sequences,
    question: Sequences,
    layers: Layers,
    passes: Passes,
    terms: Terms,
    scan: ScanArgs,
    episode: ForwardArgs,
    memories: Sequences,
    logits: Sequences,
    padding_score: float,
    pass_count: int,
    length: int,
    META: tl.constexpr,
) -> None:
    """Each program runs all the passes of one story.

    `scan.gate` and `episode.final` are views of `passes`, so the GRU reads its gates and writes its final state there.
    """
    TILES: tl.constexpr = META.scores
    LOOP: tl.constexpr = META.loop
    first_pass = program_story(scan.mask, length)
    for first in tl.range(0, META.size, LOOP.columns, num_stages=1):
        columns = column_tile(first, LOOP.columns)
        question_tile = load_float(question, vector_row(first_pass), columns, META.size)
        store_vector(passes.vectors, first_pass, MEMORY, columns, META.size, question_tile)
        for run in range(0, pass_count):
            store_vector(passes.vectors, in_pass(first_pass, run), QUESTION, columns, META.size, question_tile)
    tl.debug_barrier()

    for run in tl.range(0, pass_count, num_stages=1):
        story = in_pass(first_pass, run)
        if META.is_dmn:
            make_keys(layers, passes.vectors, story, LOOP)
            make_probe_terms(layers, passes.vectors, terms, story, TILES)
        score_facts(facts, scan.mask, layers, passes, terms, story, META)
        scores_to_gates(passes.scalars, scan.mask, logits, padding_score, story, META)
        _episode(scan, episode, story, LOOP)
        update_memory(layers, passes.vectors, memories, story, META)


@triton.jit(do_not_specialize=["pass_count", "length"])
def memory_backward(
    facts: Sequences,
    layers: Layers,
    passes: Passes,
    scan: ScanArgs,
    episode_grads: BackwardArgs,
    memories_grad: Sequences,
    logits_grad: Sequences,
    grads: Gradients,
    question_grad: Sequences,
    pass_count: int,
    length: int,
    META: tl.constexpr,
) -> None:
    """Each program runs all the passes of one story in reverse.

    `episode_grads.final` and `episode_grads.gate` are views of `grads`, so the GRU reads the episode's gradient and
    writes the gates' gradients there.
    """
    LOOP: tl.constexpr = META.loop
    first_pass = program_story(scan.mask, length)
    for first in tl.range(0, META.size, LOOP.columns, num_stages=1):
        store_vector(grads.running, first_pass, MEMORY, column_tile(first, LOOP.columns), META.size, 0.0)
        store_vector(grads.running, first_pass, QUESTION, column_tile(first, LOOP.columns), META.size, 0.0)
    tl.debug_barrier()

    for done in tl.range(0, pass_count, num_stages=1):
        story = in_pass(first_pass, pass_count - 1 - done)
        update_backward(layers, passes.vectors, memories_grad, grads, story, META)
        _episode_backward(scan, episode_grads, story, LOOP)
        output_layer_backward(scan.mask, layers, passes, logits_grad, grads, story, META)
        features_backward(facts, scan.mask, layers, passes, grads, story, done > 0, META)
        if META.is_dmn:
            keys_backward(layers, grads, story, LOOP)

    for first in tl.range(0, META.size, LOOP.columns, num_stages=1):
        columns = column_tile(first, LOOP.columns)
        grad_as_question = load_vector(grads.running, first_pass, QUESTION, columns, META.size)
        grad_as_initial_memory = load_vector(grads.running, first_pass, MEMORY, columns, META.size)
        store(question_grad, vector_row(first_pass), columns, META.size, grad_as_question + grad_as_initial_memory)
