import pytest
import torch

from tests.ops.checking import agrees, each_dtype, holes, on, on_hardware
from tests.ops.examples import cell_weights, run_layer

pytestmark = [pytest.mark.op("recurrent"), pytest.mark.parametrize("cell", ["gru", "lstm"])]


def layer(cell, directions, batch, steps, inputs, size):
    weights = [w for _ in range(directions) for w in cell_weights(inputs, size, 4 if cell == "lstm" else 3)]
    state = {name: torch.randn(directions, batch, size) for name in (("h0", "c0") if cell == "lstm" else ("h0",))}
    return [torch.randn(batch, steps, inputs), *weights], state


@each_dtype
@pytest.mark.parametrize("directions", [1, 2])
def test_initial_state_and_gaps(target, cell, dtype, directions):
    args, state = layer(cell, directions, 5, 9, 7, 20)
    agrees(target, run_layer, *args, cell=cell, mask=holes(5, 9), **state, dtype=dtype)


@pytest.mark.parametrize(
    "sizes",
    [
        (2, 40, 5, 9),
        (3, 5, 200, 100),
        *on_hardware((75, 40, 6, 8), (2, 300, 5, 9), (7, 11, 200, 100), (3, 4, 300, 512)),
    ],
    ids=str,
)
def test_many_samples_steps_and_units(target, cell, sizes):
    args, state = layer(cell, 2, *sizes)
    agrees(target, run_layer, *args, cell=cell, mask=torch.randint(0, sizes[1] + 1, sizes[:1]), **state)


def test_no_biases(target, cell):
    (input, weight_ih, weight_hh, *_), _ = layer(cell, 1, 3, 5, 7, 9)
    agrees(target, run_layer, input, weight_ih, weight_hh, None, None, cell=cell)


@pytest.mark.parametrize("used", [0, 1, -1])
def test_one_output_alone_has_a_gradient(target, cell, used):
    args, state = layer(cell, 2, 3, 5, 7, 9)
    agrees(target, lambda *args, **state: run_layer(*args, cell=cell, **state)[used], *args, **state)


def test_saturated_gates(target, cell):
    (input, *weights), _ = layer(cell, 1, 3, 4, 1, 8)
    agrees(target, run_layer, input.sign() * 1e4, *weights, cell=cell)


@each_dtype
@pytest.mark.parametrize("sizes", [(1, 1, 64, 48), (2, 2, 37, 21)], ids=str)
def test_so_few_steps_that_the_weights_are_read_in_place(target, cell, dtype, sizes):
    args, state = layer(cell, 2, *sizes)
    agrees(target, run_layer, *args, cell=cell, **state, dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.float32, *on_hardware(torch.bfloat16, torch.float16)], ids=str)
@pytest.mark.parametrize("directions", [1, 2])
@pytest.mark.parametrize("masked", [False, True])
def test_resets(target, cell, dtype, directions, masked):
    args, state = layer(cell, directions, 5, 9, 7, 20)
    options = {"reset": torch.rand(5, 9) < 0.3, "mask": holes(5, 9) if masked else None}
    agrees(target, run_layer, *args, cell=cell, **options, **state, dtype=dtype)


def test_resets_with_weights_too_wide_to_stay_on_a_chip(target, cell):
    args, state = layer(cell, 2, 3, 4, 5, 136)
    agrees(target, run_layer, *args, cell=cell, reset=torch.rand(3, 4) < 0.4, mask=holes(3, 4), **state)


def test_nan_does_not_cross_a_reset(target, cell):
    (input, *weights), _ = layer(cell, 2, 1, 6, 3, 4)
    input[0, 2] = torch.nan
    input, weights, reset = on(target, input, weights, torch.tensor([[0, 0, 1, 0, 1, 0]]))
    states = run_layer(input.requires_grad_(), *weights, cell=cell, reset=reset)[0]
    [grad] = torch.autograd.grad(states.sum(), input)
    for result in (states, grad):
        assert result[0].isnan().any(1).tolist() == [False, False, True, True, False, False]
