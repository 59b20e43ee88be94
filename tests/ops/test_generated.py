"""Drawn shapes, layouts, dtypes, masks and options, against float64.

The draws are the same on every run. FASTMC_TEST_EXAMPLES asks for more of them.
"""

import os

import pytest
import torch

import fastmc
from tests.ops.checking import DTYPES, agrees
from tests.ops.examples import OPS, cell_weights, example, memory_weights, remember, run_layer

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies


@pytest.fixture(autouse=True)
def no_borrowed_constants(monkeypatch):
    """Stop Hypothesis from drawing constants out of our loaded modules, which would make draws depend on test order."""
    providers = hypothesis.internal.conjecture.providers
    if hasattr(providers, "_get_local_constants"):
        monkeypatch.setattr(providers, "_get_local_constants", lambda: providers._local_constants)


class Drawer:
    """Draws a call's sizes, layouts and options. `wide` marks a tensor that may stay float32 beside half inputs."""

    def __init__(self, data, longest):
        self.draw, self.longest, self.wide_tensors = data.draw, longest, []
        torch.manual_seed(self.draw(st.integers(0, 2**31)))
        self.offset = self.one_of(0, 0, 100, -5)  # the mean of the data, as opposed to the weights

    def one_of(self, *choices):
        return self.draw(st.sampled_from(choices))

    def flag(self):
        return self.draw(st.booleans())

    def batch(self):
        return self.one_of(2, 1, 3, 5, 0)

    def length(self):
        return self.draw(st.integers(1, 6) | st.integers(0, self.longest))

    def width(self):
        return self.draw(st.integers(1, 40) | st.sampled_from([16, 32, 48, 64, 100]))

    def laid_out(self, x):
        """`x` with its dimensions in any order, with gaps and an offset, or with one dimension expanded."""
        kind = self.one_of("dense", "permuted", "sliced", "expanded")
        if kind == "dense":
            return x
        if kind == "expanded":
            dim = self.draw(st.integers(0, x.dim() - 1))
            return x.narrow(dim, 0, min(1, x.shape[dim])).expand_as(x)
        order = self.draw(st.permutations(range(x.dim()))) if kind == "permuted" else range(x.dim())
        strides, extent = [0] * x.dim(), self.one_of(1, 2)
        for dim in reversed(order):
            strides[dim], extent = extent, extent * (x.shape[dim] + self.one_of(1, 0, 3)) or 1
        offset = self.one_of(0, 1, 8)
        return x.new_zeros(extent + offset).as_strided(x.shape, strides, offset).copy_(x)

    def data(self, *shape):
        return self.laid_out(torch.randn(shape) + self.offset)

    def wide(self, x):
        x = self.laid_out(x)
        self.wide_tensors += [x] * self.flag()
        return x

    def optional(self, x):
        return self.wide(x) if self.flag() else None

    def window(self):
        return (-1, -1) if self.flag() else (self.one_of(-1, 0, 3, 40), self.one_of(0, -1, 2, 17))

    def mask(self, batch, length):
        kind = self.one_of("none", "lengths", "flags")
        if kind == "lengths":
            return self.laid_out(torch.randint(length + 1, (batch,)))
        return None if kind == "none" else self.laid_out(torch.rand(batch, length) < self.one_of(0.7, 0.2))


def trilinear_similarity(d):
    _, (context, query, weight, bias), _ = example("trilinear_similarity", d.batch(), d.length(), d.length(), d.width())
    return (
        fastmc.trilinear_similarity,
        [d.data(*context.shape), d.data(*query.shape), d.wide(weight), d.optional(bias)],
        {},
    )


def bi_attention(d):
    _, (context, query, weight, _), _ = trilinear_similarity(d)
    options = {name: d.flag() for name in ("zero_padding", "concat", "need_weights")}
    for name, x in (("context", context), ("query", query)):
        options |= {f"{name}_mask": d.mask(*x.shape[:2]), f"score_{name}": d.data(*x.shape) if d.flag() else None}
    # Expanded inputs tie exactly, and which of nearly tied scores is the largest depends on rounding.
    scored = query if options["score_query"] is None else options["score_query"]
    mode = d.one_of("max", "coattention") if scored.stride(1) else "coattention"
    return fastmc.bi_attention, [context, query, weight], {**options, "mode": mode}


def drawn_weights(d, inputs, size, blocks):
    weight_ih, weight_hh, *biases = cell_weights(inputs, size, blocks)
    return [d.wide(weight_ih), d.wide(weight_hh), *map(d.optional, biases)]


def gated_gru(d):
    batch, steps, inputs, size, mode = d.batch(), d.length(), d.width(), d.width(), d.one_of("dmn", "agru", "augru")
    weights = drawn_weights(d, inputs, size, d.one_of(3, 2) if mode == "agru" else 3)
    options = {"mask": d.mask(batch, steps), "h0": d.optional(torch.randn(batch, size)), "return_states": d.flag()}
    return (
        fastmc.gated_gru,
        [d.data(batch, steps, inputs), d.wide(torch.rand(batch, steps)), *weights],
        {**options, "mode": mode},
    )


def recurrent(d):
    batch, steps, inputs, size = d.batch(), d.length(), d.width(), d.width()
    cell, directions = d.one_of("gru", "lstm"), d.one_of(1, 2)
    weights = [w for _ in range(directions) for w in drawn_weights(d, inputs, size, 4 if cell == "lstm" else 3)]
    if any(w is None for w in weights):  # A module has all its biases or none.
        weights = [w if index % 4 < 2 else None for index, w in enumerate(weights)]
    state = {name: d.optional(torch.randn(directions, batch, size)) for name in ("h0", "c0")[: 1 + (cell == "lstm")]}
    if any(x is None for x in state.values()):  # It takes both parts of a state or neither.
        state = {}
    return run_layer, [d.data(batch, steps, inputs), *weights], {"cell": cell, "mask": d.mask(batch, steps), **state}


def episodic_memory(d):
    batch, steps, size, passes = d.batch(), d.length(), d.width(), d.one_of(2, 1, 3)
    weights = map(d.wide, memory_weights(size, d.one_of("dmn", "dmn+"), passes))
    args = [d.data(batch, steps, size), d.data(batch, size), *weights]
    return remember, args, {"mask": d.mask(batch, steps), "passes": passes}


def masked_attention(d):
    batch, key_heads, rows, columns, width = d.batch(), d.one_of(1, 2), d.length(), d.length(), d.width()
    heads = key_heads * d.one_of(1, 2)
    args = [
        d.data(batch, heads, rows, width),
        d.data(batch, key_heads, columns, width),
        d.data(batch, key_heads, columns, d.width()),
    ]
    noise = torch.randn([size if d.flag() else 1 for size in (batch, heads, rows, columns)])
    kind = d.one_of("none", "bool", "float")
    mask = (
        None
        if kind == "none"
        else d.laid_out(noise > -0.5)
        if kind == "bool"
        else d.wide(noise.masked_fill(noise < -1, -torch.inf))
    )
    options = {"key_mask": d.mask(batch, columns), "query_mask": d.mask(batch, rows), "need_weights": d.flag()}
    options |= {"align": d.one_of("top_left", "bottom_right"), "scale": d.one_of(None, -0.1), "enable_gqa": True}
    options["window_size"] = d.window()
    return fastmc.masked_attention, [*args, mask, d.one_of(0.0, 0.3), d.flag()], options


def varlen_attn(d):
    batch, key_heads, width = d.batch(), d.one_of(1, 2), d.width()
    queries, keys = ([d.length() for _ in range(batch)] for _ in range(2))
    args = [
        d.data(sum(queries), key_heads * d.one_of(1, 2), width),
        d.data(sum(keys), key_heads, width),
        d.data(sum(keys), key_heads, d.width()),
    ]
    for lengths in (queries, keys):
        offsets = torch.tensor([0, *lengths]).cumsum(0).to(d.one_of(torch.int32, torch.int64))
        args.append(offsets.repeat_interleave(2)[::2] if d.flag() else offsets)
    args += [max(lengths, default=0) + d.one_of(0, 100) for lengths in (queries, keys)]
    options = {"window_size": d.window(), "dropout_p": d.one_of(0.0, 0.3), "scale": d.one_of(None, -0.1)}
    return fastmc.varlen_attn, args, {**options, "enable_gqa": True}


@pytest.mark.parametrize("op", OPS)
def test_drawn_calls(target, op):
    examples = int(os.environ.get("FASTMC_TEST_EXAMPLES", 40 if target.backend == "cpu" else 8))

    @hypothesis.settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(st.data())
    def check(data):
        drawer = Drawer(data, longest=20 if target.simulated else 90)
        function, args, options = globals()[op](drawer)
        # Far from zero, a few nearly tied scores decide the whole error, and plain PyTorch's is a matter of luck.
        dtype, neighbours = drawer.one_of(*DTYPES), 8 if drawer.offset else 0
        agrees(target, function, *args, dtype=dtype, wide=drawer.wide_tensors, neighbours=neighbours, **options)

    check()
