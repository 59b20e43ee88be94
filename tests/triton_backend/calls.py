"""The calls whose kernels are compiled and counted."""

from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from tests.ops.examples import cell_weights, example, memory_weights

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32, "tf32": torch.float32}


class Call(NamedTuple):
    op: str
    width: int
    precision: str  # a key of DTYPES
    options: tuple = ()  # pairs of a name and a value
    long: int = 50  # the context's length, or the number of steps
    short: int = 30  # the query's length
    batch: int = 2

    def __str__(self):
        options = [value if isinstance(value, str) else name for name, value in self.options]
        sizes = [f"J{self.short}"] * (self.short != 30) + [f"B{self.batch}"] * (self.batch != 2)
        return "-".join([self.op, str(self.width), self.precision, *options, *sizes])

    def forward(self, training=True):
        """Run the call, and return its floating inputs and its outputs."""
        function, args, masks = example(self.op, self.batch, self.long, self.short, self.width)
        options = dict(self.options)
        if options.pop("dmn+", False):
            args = [*args[:2], *memory_weights(self.width, "dmn+")]
        if self.op in ("gated_gru", "recurrent"):
            args = self._layer(args, options.pop("odd input", False), options.get("cell", "lstm"))
        narrowed = 1 if options.pop("float32 weights", False) else len(args)
        args = [x.to(DTYPES[self.precision]) for x in args[:narrowed]] + args[narrowed:]
        args = [x.requires_grad_(training) for x in args]
        if options.pop("score_inputs", False):
            options.update(score_context=args[0] * 2, score_query=args[1] * 2)
        if options.pop("reset", False):
            options["reset"] = torch.rand(self.batch, self.long) < 0.1
        if options.pop("unmasked", False):
            masks = {}
        return args, tree_leaves(function(*args, **masks, **options))

    def _layer(self, args, odd_input, cell):
        """A recurrent layer's arguments. The input is as wide as the output, or one wider with `odd_input`."""
        directions, blocks = (1, 3) if self.op == "gated_gru" else (2, 4 if cell == "lstm" else 3)
        inputs = directions * self.width + odd_input
        weights = [x for _ in range(directions) for x in cell_weights(inputs, self.width, blocks)]
        return [torch.randn(self.batch, self.long, inputs), *args[1 : -len(weights)], *weights]

    def train(self):
        args, outputs = self.forward()
        torch.autograd.grad(outputs, args, [torch.ones_like(y) for y in outputs])


MAX, COATTENTION = (("mode", "max"),), (("mode", "coattention"),)
GRU, DMN_PLUS, FLOAT32_WEIGHTS = (("cell", "gru"),), (("dmn+", True),), (("float32 weights", True),)
ODD_INPUT, RESET = (("odd input", True),), (("reset", True),)
LARGE_BATCH = {"long": 2, "batch": 6000}  # so many sequences that a program takes 16, where there are tensor cores


def usual_calls(precision):
    """Every kernel that a short query reaches, at the papers' sizes."""
    for width in (128, 200):
        yield Call("trilinear_similarity", width, precision)
        yield Call("bi_attention", width, precision, MAX)
        yield Call("bi_attention", width, precision, COATTENTION)
    for size in (36, 80, 128, 512):
        yield Call("gated_gru", size, precision)
    yield Call("recurrent", 100, precision)
    yield Call("episodic_memory", 80, precision)


def other_calls(precision):
    """The other buckets, options and extremes of width."""
    for short in (50, 100):
        yield Call("trilinear_similarity", 200, precision, short=short)
        yield Call("bi_attention", 200, precision, MAX, short=short)
        yield Call("bi_attention", 200, precision, COATTENTION, short=short)
    everything = ("need_weights", True), ("zero_padding", True), ("score_inputs", True)
    for mode in (MAX, COATTENTION):
        yield Call("bi_attention", 128, precision, (*mode, *everything))
        yield Call("bi_attention", 1024, precision, (*mode, ("concat", False), ("unmasked", True)))
    for size in (1, 128, 1024):
        yield Call("gated_gru", size, precision, (("mode", "agru"), ("unmasked", True)))
        yield Call("gated_gru", size, precision, (("mode", "augru"), ("return_states", True)))
    for size in (36, 80):
        yield Call("gated_gru", size, precision, **LARGE_BATCH)
    yield Call("recurrent", 64, precision, **LARGE_BATCH)
    yield Call("recurrent", 100, precision, GRU)
    yield Call("recurrent", 100, precision, FLOAT32_WEIGHTS)
    yield Call("recurrent", 100, precision, ODD_INPUT)
    for size in (25, 128, 256):
        yield Call("recurrent", size, precision)
        yield Call("recurrent", size, precision, RESET)
    yield Call("episodic_memory", 80, precision, DMN_PLUS)
    yield Call("episodic_memory", 80, precision, FLOAT32_WEIGHTS)
    for size in (50, 128, 1024):
        yield Call("episodic_memory", size, precision)
