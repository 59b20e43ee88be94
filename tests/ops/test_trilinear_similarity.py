import pytest
import torch

from fastmc import trilinear_similarity
from tests.ops.checking import agrees, each_dtype, on
from tests.ops.examples import flow_operands

pytestmark = pytest.mark.op("trilinear_similarity")


def test_equals_a_linear_layer_on_the_concatenation(target):
    context, query, weight, bias = on(target, *flow_operands(2, 6, 4, 10), torch.tensor(0.5))
    rows, columns = torch.broadcast_tensors(context[:, :, None], query[:, None])
    expected = torch.cat([rows, columns, rows * columns], 3) @ weight + bias
    torch.testing.assert_close(trilinear_similarity(context, query, weight, bias), expected)


@each_dtype
@pytest.mark.parametrize("sizes", [(2, 150, 30, 200), (1, 20, 140, 520)], ids=str)
def test_several_tiles_without_bias(target, dtype, sizes):
    agrees(target, trilinear_similarity, *flow_operands(*sizes), dtype=dtype)


def test_float32_parameters_beside_half_inputs(target):
    args = *flow_operands(2, 9, 5, 24), torch.randn(1)
    agrees(target, trilinear_similarity, *args, dtype=torch.bfloat16, wide=args[2:])
