"""Each operation that a cell may use, alone and in randomly drawn cells."""

import random

import pytest
import torch
import torch.nn.functional as F

from fastmc.backends import cpu
from tests.scan.checking import agrees, fused
from tests.scan.operations import JUMPING, POSITIVE, SMOOTH, UNARY, WIDTH, composed_cell, constants, named
from tests.targets.cpu import instruction_set

OPERATIONS = SMOOTH | JUMPING


@pytest.fixture(autouse=True)
def poisoned_scratch():
    with instruction_set(cpu.module().instruction_set()):
        yield


@pytest.mark.parametrize("batch", [1, 3, WIDTH])
@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation(name, batch):
    """At a batch of WIDTH, no shape tells a weight from a constant of each sample."""

    def cell(x, h, values):
        return OPERATIONS[name](x, h, named(values)).tanh()

    agrees(cell, torch.randn(batch, 3, WIDTH), torch.randn(batch, WIDTH), constants(batch))


@pytest.mark.parametrize("seed", range(120))
def test_a_drawn_cell(seed):
    draw, sets = random.Random(seed), cpu.module().instruction_sets()
    batch, length, parts = draw.choice([1, 2, 5, WIDTH, 40]), draw.choice([1, 2, 5, 7]), draw.randint(1, 3)
    count = 2 + parts
    plan = [(draw.choice(list(SMOOTH)), *draw.choices(range(count + i), k=2)) for i in range(draw.randint(1, 7))]
    # A part of the next state may also be an input, or another part as it is.
    results = [count + len(plan) - 1, *draw.choices(range(count + len(plan)), k=parts - 1)]
    draw.shuffle(results)

    cell = composed_cell(plan, results)
    torch.manual_seed(seed)
    options = {"mask": torch.rand(batch, length) < 0.7, "reset": torch.rand(batch, length) < 0.2, "reverse": True}
    options = {name: value for name, value in options.items() if draw.random() < 0.5}
    inputs, state = tuple(torch.randn(2, batch, length, WIDTH)), tuple(torch.randn(parts, batch, WIDTH))
    if "mask" in options:
        inputs[0][~options["mask"]] = torch.nan
    with instruction_set(sets[seed % len(sets)]):
        agrees(cell, inputs, state, constants(batch), **options)


@pytest.mark.parametrize("name", cpu.module().instruction_sets())
def test_functions_over_their_whole_range(name):
    special = torch.tensor([0, 1, 88.5, 89, 1e4, 1e5, 3e38, torch.inf, torch.nan])
    x = torch.cat([torch.logspace(-20, 2, 400), special])
    x = torch.cat([x, -x]).view(1, 1, -1)
    functions = [*UNARY[:11], *POSITIVE, torch.round, torch.floor, torch.relu, F.softplus, F.logsigmoid]
    for function in functions:
        with instruction_set(name):
            got, _ = fused(lambda x, h, f=function: f(x), x, torch.zeros(1, x.shape[2]))
        tolerance = 3e-7 if function in (torch.sin, torch.cos, torch.erf) else 1e-37
        # exp2 inherits the rounding of its product with log(2).
        torch.testing.assert_close(
            got,
            function(x),
            rtol=1e-5 if function is torch.exp2 else 1e-6,
            atol=tolerance,
            equal_nan=True,
            msg=lambda text, f=function: f"{f.__name__}: {text}",
        )
