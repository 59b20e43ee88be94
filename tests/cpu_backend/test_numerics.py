"""Tests the kernels' own dtype conversions, exp and tanh, through op calls that isolate each of them."""

import pytest
import torch

import fastmc
from tests.ops.checking import assert_same_bits

pytestmark = pytest.mark.hardware
each_half = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["float16", "bfloat16"])


def convert_through_kernel(state, dtype):
    """Make a kernel read `state` as float32 and write it as `dtype`. A GRU over zero steps returns its h0."""
    rows, weight = state.view(-1, 16), torch.zeros(48, 16, dtype=dtype)
    input = torch.zeros(len(rows), 0, 16, dtype=dtype)
    return fastmc.gated_gru(input, input[..., 0], weight, weight, h0=rows).flatten()


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).short().view(dtype)


@each_half
@pytest.mark.op("gated_gru")
def test_every_half_value_survives_a_round_trip(target, dtype):
    values = every_value(dtype)
    torch.testing.assert_close(convert_through_kernel(values, dtype), values, rtol=0, atol=0, equal_nan=True)


@each_half
@pytest.mark.op("gated_gru")
def test_narrowing_rounds_to_nearest_even(target, dtype):
    values = every_value(dtype).double().nan_to_num(0, 0, 0).sort().values
    ties = ((values + values.roll(1)) / 2).float()
    ties[:4] = torch.tensor([65519.9, 65520, 1e30, 3.4e38])
    for state in (ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0)):
        assert_same_bits(convert_through_kernel(state, dtype), state.to(dtype))


@pytest.mark.op("gated_gru")
def test_tanh_is_accurate_at_every_scale(target):
    """With these weights, one step of an AGRU from zeros computes tanh(x)."""
    x = torch.cat([torch.logspace(-30, 3, 20_000), torch.linspace(-10, 10, 20_001)])
    weight_ih, weight_hh = torch.tensor([[0.0], [1.0]]), torch.zeros(2, 1)
    got = fastmc.gated_gru(x.view(-1, 1, 1), torch.ones(len(x), 1), weight_ih, weight_hh, mode="agru")
    torch.testing.assert_close(got.flatten().double(), x.double().tanh(), rtol=3 * 2**-23, atol=0)


@pytest.mark.op("masked_attention")
def test_exp_is_accurate_down_to_underflow(target):
    """The softmax of the scores (x, 0) gives sigmoid(x), which is nearly exp(x) for very negative x."""
    x = torch.linspace(-80, 0, 40_001).view(1, -1, 1)
    key = torch.tensor([1.0, 0.0]).view(1, 2, 1)
    _, weights = fastmc.masked_attention(x, key, key, need_weights=True)
    torch.testing.assert_close(weights[..., :1].double(), x.double().sigmoid(), rtol=3 * 2**-23, atol=0)
