"""The calls whose kernels are compiled and counted."""

from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from tests.ops.examples import example

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32, "tf32": torch.float32}


class Call(NamedTuple):
    op: str
    width: int
    precision: str  # a key of DTYPES
    options: tuple = ()  # pairs of a name and a value
    long: int = 50
    short: int = 30

    def __str__(self):
        options = [value if isinstance(value, str) else name for name, value in self.options]
        return "-".join([self.op, str(self.width), self.precision, *options, *[f"J{self.short}"] * (self.short != 30)])

    def forward(self, batch=2, training=True):
        """The floating inputs and the outputs."""
        function, args, masks = example(self.op, batch, self.long, self.short, self.width)
        args, options = [x.to(DTYPES[self.precision]).requires_grad_(training) for x in args], dict(self.options)
        if options.pop("dmn+", False):
            args = args[:7]
        if options.pop("scored_apart", False):
            options.update(score_context=args[0] * 2, score_query=args[1] * 2)
        if options.pop("unmasked", False):
            masks = {}
        return args, tree_leaves(function(*args, **masks, **options))

    def train(self, batch=2):
        args, outputs = self.forward(batch)
        torch.autograd.grad(outputs, args, [torch.ones_like(y) for y in outputs])


MAX, COATTENTION = (("mode", "max"),), (("mode", "coattention"),)


def usual_calls(precision):
    """Every kernel that a short query reaches, at the papers' sizes."""
    for width in (128, 200):
        yield Call("trilinear_similarity", width, precision)
        yield Call("bi_attention", width, precision, MAX)
        yield Call("bi_attention", width, precision, COATTENTION)
    for size in (36, 80, 128, 512):
        yield Call("gated_gru", size, precision)
        yield Call("gate_scores", size, precision)


def other_calls(precision):
    """The other buckets, options and extremes of width."""
    for short in (50, 100):
        yield Call("trilinear_similarity", 200, precision, short=short)
        yield Call("bi_attention", 200, precision, MAX, short=short)
        yield Call("bi_attention", 200, precision, COATTENTION, short=short)
    everything = ("need_weights", True), ("zero_padding", True), ("scored_apart", True)
    for mode in (MAX, COATTENTION):
        yield Call("bi_attention", 128, precision, (*mode, *everything))
        yield Call("bi_attention", 1024, precision, (*mode, ("concat", False), ("unmasked", True)))
    for size in (1, 128, 1024):
        yield Call("gated_gru", size, precision, (("mode", "agru"), ("unmasked", True)))
        yield Call("gated_gru", size, precision, (("mode", "augru"), ("return_states", True)))
    yield Call("gate_scores", 80, precision, (("dmn+", True),))
