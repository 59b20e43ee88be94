"""Each operation that a cell may use, in the interpreter. `test_generated.py` runs this with `--target triton`."""

import random

import pytest
import torch
import torch.nn.functional as F

from tests.scan.checking import agrees
from tests.scan.operations import JUMPING, POSITIVE, SMOOTH, UNARY, WIDTH, composed_cell, constants, named
from tests.triton_backend.traced_cells import on_triton

pytestmark = [pytest.mark.usefixtures("target"), pytest.mark.op("scan")]
OPERATIONS = SMOOTH | JUMPING


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation(name):
    def cell(x, h, values):
        return OPERATIONS[name](x, h, named(values)).tanh()

    agrees(cell, torch.randn(2, 2, WIDTH), torch.randn(2, WIDTH), constants(2), run=on_triton)


@pytest.mark.parametrize("seed", range(30))
def test_a_drawn_cell(seed):
    """A part of the next state may also be an input, or another part as it is."""
    draw = random.Random(seed)
    batch, parts = draw.choice([1, 2]), draw.randint(1, 3)
    plan = [(draw.choice(list(SMOOTH)), *draw.choices(range(2 + parts + i), k=2)) for i in range(draw.randint(1, 4))]
    results = [-1, *draw.choices(range(2 + parts + len(plan)), k=parts - 1)]
    draw.shuffle(results)

    cell = composed_cell(plan, results)
    torch.manual_seed(seed)
    options = {"mask": torch.rand(batch, 4) < 0.7, "reset": torch.rand(batch, 4) < 0.3, "reverse": draw.random() < 0.5}
    inputs, state = tuple(torch.randn(2, batch, 4, WIDTH)), tuple(torch.randn(parts, batch, WIDTH))
    inputs[0][~options["mask"]] = torch.nan
    agrees(cell, inputs, state, constants(batch), run=on_triton, **options)


@pytest.mark.parametrize("function", [*UNARY[:11], *POSITIVE, torch.round, torch.floor, torch.relu, F.logsigmoid])
def test_a_function_over_its_whole_range(function):
    """The bounds are those of the CPU's kernels."""
    special = torch.tensor([0, 0.5, 1, 1.5, 2.5, 88.5, 89, 1e4, 1e5, 3e38, torch.inf, torch.nan])
    x = torch.cat([torch.logspace(-20, 2, 400), special])
    x = torch.cat([x, -x]).view(1, 1, -1)
    got, _ = on_triton(lambda x, h: function(x), x, torch.zeros(1, x.shape[2]))
    rtol, atol = (
        1e-5 if function is torch.exp2 else 1e-6,
        3e-7 if function in (torch.sin, torch.cos, torch.erf) else 1e-37,
    )
    torch.testing.assert_close(got, function(x), rtol=rtol, atol=atol, equal_nan=True)


@pytest.mark.parametrize("groups", [1, 2])
def test_a_maximum_keeps_nan_and_infinities(groups):
    x = torch.tensor([[[1, torch.nan, 2, 3, 4, 5], [-torch.inf] * 6, [torch.inf, 0, 0, -3, -2, -1]]])

    def cell(x, h):
        return x.unflatten(1, (groups, -1)).amax(2)

    got, _ = on_triton(cell, x, torch.zeros(1, groups))
    torch.testing.assert_close(got[0], cell(x[0], None), equal_nan=True)
