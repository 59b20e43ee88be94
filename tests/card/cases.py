"""Calls that between them reach every form of every Triton kernel, and a way to run one."""

from contextlib import nullcontext
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import fastmc
from tests.scan.cells import CELLS, Scanned

# The type that the values are rounded to, and the largest error allowed as a share of a result's norm.
PRECISIONS = {
    "float32": (torch.float32, 1e-5),
    "tf32": (torch.float32, 1e-2),
    "float16": (torch.float16, 5e-3),
    "bfloat16": (torch.bfloat16, 3e-2),
    "autocast": (torch.bfloat16, 3e-2),
}


def padding(batch, length, form):
    """The first sample is full, and the last is empty if there are more than two. Flags also have holes."""
    lengths = torch.randint(1, length + 1, (batch,))
    lengths[0], lengths[2:][-1:] = length, 0
    flags = (torch.arange(length) < lengths[:, None]) & (torch.rand(batch, length) < 0.85)
    return {"lengths": lengths, "flags": flags, None: None}[form]


# A case returns a function or a module, its floating inputs, and its other arguments.


def similarity(width, queries=11):
    inputs = torch.randn(2, 70, width), torch.randn(2, queries, width), torch.randn(3 * width) / width**0.5
    return fastmc.trilinear_similarity, inputs, {}


def attention(width, mode, batch=3, rows=70, queries=11, mask="flags", **options):
    inputs = torch.randn(batch, rows, width), torch.randn(batch, queries, width), torch.randn(3 * width) / width**0.5
    masks = {"context_mask": padding(batch, rows, mask), "query_mask": padding(batch, queries, mask)}
    return fastmc.bi_attention, inputs, {**masks, "mode": mode, **options}


def gated(size, batch=3, steps=6, mask="lengths", **options):
    inputs = torch.randn(batch, steps, size), torch.rand(batch, steps), *torch.nn.GRUCell(size, size).parameters()
    return fastmc.gated_gru, inputs, {"mask": padding(batch, steps, mask), **options}


def recurrent(kind, width, size, batch=3, steps=6, mask="flags", reset=False, **settings):
    module = getattr(fastmc.nn, kind)(width, size, batch_first=True, bidirectional=True, **settings)
    options = {"mask": padding(batch, steps, mask), "reset": torch.rand(batch, steps) < 0.3 if reset else None}
    return module, [torch.randn(batch, steps, width)], options


def traced(name, size, batch=3, steps=5, mask="flags", reset=False, reverse=False):
    cell = CELLS[name](24, size)
    options = {"mask": padding(batch, steps, mask), "reset": torch.rand(batch, steps) < 0.3 if reset else None}
    inputs = torch.randn(batch, steps, 24), *torch.randn(cell.parts, batch, size)
    return Scanned(cell), inputs, options | {"reverse": reverse}


def memory(variant, size, batch=3, steps=35, mask="flags", passes=2):
    inputs = torch.randn(batch, steps, size), torch.randn(batch, size)
    options = {"mask": padding(batch, steps, mask), "return_memories": True}
    return fastmc.nn.EpisodicMemory(size, passes, variant), inputs, options


CASES = {
    "memory-dmn-80": partial(memory, "dmn", 80),
    "memory-dmn+-80": partial(memory, "dmn+", 80, mask="lengths"),
    "similarity-200": partial(similarity, 200),
    "max-200": partial(attention, 200, "max"),
    "coattention-128": partial(attention, 128, "coattention", mask="lengths"),
    "gated-80": partial(gated, 80),
    "gated-streamed-200": partial(gated, 200, mode="augru", return_states=True),
    "lstm-100": partial(recurrent, "LSTM", 200, 100),
    "gru-reset-128": partial(recurrent, "GRU", 100, 128, mask="lengths", reset=True),
    "memory-streamed-200": partial(memory, "dmn", 200, batch=2, steps=5),
    "memory-dmn-128": partial(memory, "dmn", 128, batch=2, steps=5, mask=None),
    "memory-dmn+-50": partial(memory, "dmn+", 50, steps=19),
    "memory-dmn-odd-25": partial(memory, "dmn", 25, steps=19),
    "memory-one-fact": partial(memory, "dmn+", 80, batch=1, steps=1, mask="lengths"),
    "memory-140-facts": partial(memory, "dmn+", 80, batch=1, steps=140, mask="lengths"),
    "max-530-rows": partial(attention, 200, "max", batch=1, rows=530),
    "coattention-530-rows": partial(attention, 128, "coattention", batch=1, rows=530, mask="lengths"),
    "max-odd-51": partial(attention, 51, "max"),
    "similarity-50-queries": partial(similarity, 200, queries=50),
    "max-50-queries": partial(attention, 200, "max", queries=50),
    "coattention-50-queries": partial(attention, 128, "coattention", queries=50),
    "similarity-70-queries": partial(similarity, 100, queries=70),
    "max-70-queries": partial(attention, 100, "max", queries=70, need_weights=True, zero_padding=True),
    "coattention-70-queries": partial(attention, 200, "coattention", queries=70),
    "gated-streamed-512": partial(gated, 512, batch=2, steps=2, mode="augru", return_states=True),
    "gated-large-batch-36": partial(gated, 36, batch=1330, steps=3, mode="augru"),
    "gru-large-batch-100": partial(recurrent, "GRU", 16, 100, batch=331, steps=2, reset=True),
    "lstm-streamed-reset-200": partial(recurrent, "LSTM", 100, 200, steps=4, reset=True),
    "lstm-odd-25": partial(recurrent, "LSTM", 51, 25, reset=True),
    "scan-normed-128": partial(traced, "normed", 128, reset=True, reverse=True),
    "scan-normed-odd-25": partial(traced, "normed", 25, mask=None),
    "scan-chained-200": partial(traced, "chained", 200, steps=3, mask="lengths"),
    "scan-averages-128": partial(traced, "averages", 128, reset=True),
    "scan-heads-48": partial(traced, "heads", 48),
    "rnn-100": partial(recurrent, "RNN", 24, 100, reset=True),
    "lstm-projected-64": partial(recurrent, "LSTM", 24, 64, mask="lengths", proj_size=20),
}


def results(case, seed, precision, training, backend):
    """The outputs and the gradients, by name. The reference gets the same values as the kernels, in float64 on a CPU.

    A `backend` of None leaves the choice to fastmc.
    """
    torch.manual_seed(seed)
    function, inputs, options = case()
    rounded, place = PRECISIONS[precision][0], "cpu" if backend == "reference" else "cuda"
    dtype = torch.float64 if backend == "reference" else torch.float32 if precision == "autocast" else rounded
    inputs = leaves = [x.detach().to(rounded).to(place, dtype).requires_grad_() for x in inputs]
    options = tree_map_only(torch.Tensor, lambda x: x.to(place), options)
    if isinstance(function, torch.nn.Module):
        leaves = [*inputs, *function.to(rounded).to(place, dtype).parameters()]
    with fastmc.use_backend(backend) if backend else nullcontext(), torch.set_grad_enabled(training):
        with torch.autocast("cuda", rounded) if precision == "autocast" else nullcontext():
            outputs = tree_leaves(function(*inputs, **options))
        weights = [torch.randn(y.shape).to(rounded).to(y) for y in outputs]
        grads = torch.autograd.grad(outputs, leaves, weights) if training else ()
    named = {f"output {i}": y.detach().cpu() for i, y in enumerate(outputs)}
    return named | {f"gradient {i}": grad.cpu() for i, grad in enumerate(grads)}


def error(found, expected):
    is_padding = expected == -1e4  # The memory's logits have this value there, which would swamp the others.
    difference = torch.where(is_padding, found - expected.to(found.dtype), found - expected)
    return float(difference.norm() / expected[~is_padding].norm().clamp(min=1e-30))
