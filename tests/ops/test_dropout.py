import pytest
import torch
from torch import randn

import fastmc
from fastmc.ops.dropout import dropout
from tests.ops.checking import agrees, assert_same_bits, each_dtype, evaluate

pytestmark = pytest.mark.op("dropout")


@each_dtype
@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("shape", [(1, 1), (3, 5, 21), (300, 256)], ids=str)
def test_has_the_references_mask(target, dtype, relu, shape):
    agrees(target, dropout, randn(shape), 0.3, relu=relu, dtype=dtype)
    agrees(target, dropout, randn(shape[::-1]).transpose(0, -1), 0.3, residual=randn(shape), relu=relu, dtype=dtype)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_drops_its_share_and_keeps_the_mean(target, backend):
    x = torch.ones(200, 100)
    assert not dropout(x, 1.0).any()
    with fastmc.use_backend(backend):
        first, second = (dropout(x, 0.25, residual=x, relu=True) - x for _ in range(2))
    assert float(first.mean()) == pytest.approx(1, abs=0.02)
    assert float(((first == 0) & (second == 0)).float().mean()) == pytest.approx(0.25**2, abs=0.01)
    assert_same_bits(dropout(-x, 0.25, False, residual=x, relu=True), x)


def test_keeps_its_dtypes_under_autocast(target):
    x = randn(4, 8)
    with torch.autocast("cpu", torch.bfloat16):
        results = dropout(x, 0.1), dropout(x.bfloat16(), 0.1), dropout(x.bfloat16(), 0.1, residual=x)
    assert [y.dtype for y in results] == [torch.float32, torch.bfloat16, torch.float32]


def test_the_residual_alone_can_need_a_gradient(target):
    residual = randn(4, 8, requires_grad=True)
    dropout(randn(4, 8), 0.5, residual=residual).sum().backward()
    assert_same_bits(residual.grad, torch.ones(4, 8))


def test_compiles(target):
    args, compiled = [randn(2, 4, 8), 0.5], torch.compile(dropout, fullgraph=True, backend="aot_eager")
    assert_same_bits(evaluate(compiled, args, {"relu": True}), evaluate(dropout, args, {"relu": True}))
