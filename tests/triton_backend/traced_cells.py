"""Generated kernels in the interpreter. `test_interpreted.py` runs this file with `--target triton`."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

import fastmc
from fastmc.backends.triton import traced_scan
from tests.scan.cells import CELLS
from tests.scan.checking import agrees, fused

pytestmark = [pytest.mark.usefixtures("target"), pytest.mark.op("scan")]
on_triton = partial(fused, backend="triton")


@pytest.mark.parametrize(("name", "reverse"), [("normed", True), ("chained", False), ("heads", True)])
def test_a_cell_with_padding_and_resets(name, reverse):
    cell, x = CELLS[name](5, 12), torch.randn(2, 4, 5)
    mask, reset = torch.tensor([[1, 0, 1, 1], [0, 1, 1, 0]]).bool(), torch.tensor([[0, 1, 1, 0], [0, 0, 1, 1]]).bool()
    x[~mask] = torch.nan
    state = tuple(torch.randn(cell.parts, 2, 12))
    agrees(cell, x, state, run=on_triton, mask=mask, reset=reset, reverse=reverse)


def test_only_some_gradients_are_wanted():
    cell, x, h = CELLS["chained"](5, 6), torch.randn(2, 2, 5), torch.randn(2, 6)
    cell.gates.requires_grad_(False)
    with fastmc.use_backend("reference"):
        expected = torch.autograd.grad(fastmc.scan(cell, x, (h,))[1][0].sum(), list(cell.candidate.parameters()))
    found = torch.autograd.grad(on_triton(cell, x, (h,))[1][0].sum(), list(cell.candidate.parameters()))
    torch.testing.assert_close(found, expected)


@pytest.mark.op("recurrent")
@pytest.mark.parametrize(
    ("kind", "options"), [("RNN", {"nonlinearity": "relu"}), ("LSTM", {"proj_size": 3, "bias": False})]
)
def test_layers_without_a_hand_written_kernel(kind, options):
    stock = getattr(torch.nn, kind)(4, 5, bidirectional=True, **options)
    fastmc.patch(ours := copy.deepcopy(stock))
    x, h, c = (torch.randn(shape, requires_grad=True) for shape in [(3, 2, 4), (2, 2, stock.proj_size or 5), (2, 2, 5)])
    state = (h, c) if kind == "LSTM" else h

    def run(layer):
        outputs = tree_leaves(layer(x, state))
        return outputs, torch.autograd.grad(
            sum(y.sin().sum() for y in outputs), [x, *tree_leaves(state), *layer.parameters()]
        )

    with (
        fastmc.use_backend("triton"),
        mock.patch.object(traced_scan, "backward", wraps=traced_scan.backward) as backward,
    ):
        torch.testing.assert_close(run(ours), run(stock))
    assert backward.call_count == 2


@pytest.mark.op("recurrent")
@pytest.mark.parametrize("shape", [(0, 2, 4), (3, 0, 4)])
def test_a_layer_with_no_step_or_no_sample(shape):
    layer, x, h = fastmc.nn.RNN(4, 5), torch.randn(shape, requires_grad=True), torch.randn(1, shape[1], 5)
    with fastmc.use_backend("triton"):
        outputs, last = layer(x, h)
    assert outputs.shape == (*shape[:2], 5)
    assert last.equal(h)
    assert not any(grad.any() for grad in torch.autograd.grad(last.sum(), [x, *layer.parameters()]))
