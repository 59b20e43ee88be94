import pytest
import torch

from fastmc import gated_gru
from tests.ops.checking import agrees, assert_same_bits, each_dtype, holes, lengths, on, on_hardware
from tests.ops.examples import cell_weights

pytestmark = pytest.mark.op("gated_gru")
each_mode = pytest.mark.parametrize("mode", ["dmn", "agru", "augru"])


def operands(batch, steps, inputs, size, blocks=3):
    return [torch.randn(batch, steps, inputs), torch.rand(batch, steps), *cell_weights(inputs, size, blocks)]


def test_dmn_mode_is_a_gated_loop_over_grucell(target):
    cell = torch.nn.GRUCell(7, 10, device=target.device)
    input, gate = on(target, torch.randn(3, 5, 7), torch.rand(3, 5))
    state = input.new_zeros(3, 10)
    for step in range(5):
        state = torch.lerp(state, cell(input[:, step], state), gate[:, step, None])
    torch.testing.assert_close(gated_gru(input, gate, *cell.parameters()), state)


@each_mode
@each_dtype
def test_initial_state_and_all_states(target, mode, dtype):
    options = {"mask": holes(4, 6), "h0": torch.randn(4, 20), "mode": mode, "return_states": True}
    agrees(target, gated_gru, *operands(4, 6, 9, 20), **options, dtype=dtype)


@each_mode
@pytest.mark.parametrize("biases", [(False, False), (True, False), (False, True)], ids=str)
def test_missing_biases_and_gates_outside_the_unit_interval(target, mode, biases):
    input, gate, *weights = operands(3, 4, 5, 8)
    given = [bias if keep else None for bias, keep in zip(weights[2:], biases, strict=True)]
    agrees(target, gated_gru, input, gate * 1.6 - 0.3, *weights[:2], *given, mode=mode)


def test_agru_takes_two_blocks(target):
    agrees(target, gated_gru, *operands(3, 4, 5, 8, blocks=2), mode="agru")


@pytest.mark.parametrize("size", [1, 36, 80, 128, 200, *on_hardware(512)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def test_hidden_sizes(target, size, dtype):
    agrees(target, gated_gru, *operands(3, 3, size, size), mask=lengths(3, 3), mode="augru", dtype=dtype)


@pytest.mark.hardware
def test_many_samples_of_many_lengths(target):
    mask = torch.randint(0, 13, (75,))
    agrees(target, gated_gru, *operands(75, 12, 6, 8), mask=mask, h0=torch.randn(75, 8), return_states=True)


def test_long_sequence(target):
    agrees(target, gated_gru, *operands(2, 140, 4, 8), mask=torch.tensor([131, 140]), return_states=True)


def test_float32_weights_gates_and_state_beside_half_input(target):
    args, h0 = operands(3, 5, 9, 12), torch.randn(3, 12)
    agrees(target, gated_gru, *args, h0=h0, dtype=torch.bfloat16, wide=[*args[1:], h0])


@pytest.mark.parametrize("used", range(2))
def test_one_output_alone_has_a_gradient(target, used):
    def one(*args, **options):
        return gated_gru(*args, **options, return_states=True)[used]

    agrees(target, one, *operands(3, 5, 9, 12), mask=holes(3, 5), h0=torch.randn(3, 12))


@pytest.mark.parametrize("steps", [0, 3])
def test_no_steps_returns_the_initial_state(target, steps):
    *args, h0, mask = on(target, *operands(2, steps, 5, 8), torch.randn(2, 8), torch.tensor([0, 0]))
    last = gated_gru(*args, h0=h0.requires_grad_(), mask=mask)
    assert_same_bits(last, h0)
    assert_same_bits(torch.autograd.grad(last.sum(), h0)[0], torch.ones_like(h0))


@each_mode
def test_saturated_gates(target, mode):
    input, gate, *weights = operands(3, 4, 1, 8)
    agrees(target, gated_gru, input.sign() * 1e4, gate, *weights, mode=mode)


def test_state_is_float32_between_steps(target):
    # Each step moves the state by less than half of bfloat16's spacing near 1.
    zero, gate, h0 = on(target, torch.zeros(2, 1), torch.full((1, 60), 2**-10), torch.ones(1, 1), dtype=torch.bfloat16)
    last = gated_gru(gate[..., None], gate, zero, zero, h0=h0, mode="agru")
    assert float(last) == pytest.approx((1 - 2**-10) ** 60, abs=2**-8)
