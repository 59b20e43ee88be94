"""Patched layers beside stock ones in every precision, at drawn sizes up to those that people train."""

import copy
import math
import random
from collections.abc import Iterator
from functools import partial
from typing import Any

import pytest
import torch

import fastmc
from bench.conftest import Compare
from fastmc.benchmarks.measure import OURS

PRECISIONS = ("float32", "high", "bfloat16", "float16", "autocast")
KINDS = ("GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "MultiheadAttention")
CASES = 12  # for each precision
MOST_MULTIPLICATIONS = 4e9


def draw(kind: str, generator: random.Random) -> tuple[int, int, int]:
    """A batch, a length and a width, each spread evenly on a logarithmic scale."""

    def spread(low: int, high: int) -> int:
        return round(math.exp(generator.uniform(math.log(low), math.log(high))))

    while True:
        batch, length, width = spread(1, 256), 1 if kind.endswith("Cell") else spread(4, 2048), 8 * spread(4, 128)
        if batch * length * width * (8 * width + 2 * length * (kind == "MultiheadAttention")) <= MOST_MULTIPLICATIONS:
            return batch, length, width


@pytest.fixture(params=PRECISIONS)
def precision(request: pytest.FixtureRequest) -> Iterator[str]:
    torch.set_float32_matmul_precision("high" if request.param == "high" else "highest")
    yield request.param
    torch.set_float32_matmul_precision("highest")


@pytest.mark.usefixtures("cpu_float32")
@pytest.mark.parametrize("index", range(CASES))
def test_drawn(compare: Compare, pytestconfig: pytest.Config, precision: str, index: int) -> None:
    kind, training = KINDS[index % len(KINDS)], index // len(KINDS) % 2 == 1
    batch, length, width = draw(kind, random.Random(f"{pytestconfig.getoption('seed')} {precision} {index}"))
    dtype = getattr(torch, precision) if precision.endswith("16") else torch.float32
    stock = getattr(torch.nn, kind)(width, 8 if kind == "MultiheadAttention" else width, dtype=dtype).train(training)
    fastmc.patch(patched := copy.deepcopy(stock))
    x = torch.randn(
        (batch, width) if kind.endswith("Cell") else (length, batch, width), dtype=dtype, requires_grad=training
    )

    def run(layer: Any) -> Any:
        with torch.autocast("cpu", enabled=precision == "autocast"):
            result = layer(x, x, x, need_weights=False) if kind == "MultiheadAttention" else layer(x)
        y = result[0] if isinstance(result, tuple) else result
        if training:
            torch.autograd.grad(y, [x, *layer.parameters()], x.to(y.dtype), allow_unused=True)
        return y

    with torch.set_grad_enabled(training):
        got, expected = (run(layer).detach().float() for layer in (patched, stock))
        assert (got - expected).norm() <= (1e-4 if precision in PRECISIONS[:2] else 3e-2) * expected.norm()
        name = f"{precision}: {kind} {width}, {batch} x {length} steps, {'training' if training else 'forward'}"
        compare("drawn", name, {OURS: partial(run, patched), "torch": partial(run, stock)}, rounds=3)
