"""The cells, `RNN` and `proj_size`, against torch's own modules in float64."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves, tree_map

import fastmc
from tests.nn.comparing import launches  # noqa: F401
from tests.ops.checking import agrees, each_dtype, holes
from tests.ops.examples import run_layer

CELLS = {
    "gru": nn.GRUCell,
    "lstm": partial(nn.LSTMCell, bias=False),
    "tanh": nn.RNNCell,
    "relu": partial(nn.RNNCell, nonlinearity="relu"),
}
STACKS = {
    "tanh": nn.RNN,
    "relu": partial(nn.RNN, nonlinearity="relu", bias=False),
    "projected": partial(nn.LSTM, proj_size=5),
}


def patched(stock):
    ours = copy.deepcopy(stock)
    assert fastmc.patch(ours).swapped
    return ours


def assert_same(stock, call, *inputs):
    def run(module, dtype):
        leaves = tree_map(lambda x: x.to(dtype, copy=True).requires_grad_(), inputs)
        outputs = [y for y in tree_leaves(call(module.to(dtype), *leaves)) if y is not None and y.is_floating_point()]
        loss = sum(y.sin().sum() for y in outputs)
        return [y.float() for y in (*outputs, *torch.autograd.grad(loss, [*tree_leaves(leaves), *module.parameters()]))]

    torch.testing.assert_close(run(patched(stock), torch.float32), run(stock, torch.float64), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("batch", [(), (1,), (70,)])
@pytest.mark.parametrize("kind", CELLS)
def test_a_cell(kind, batch, launches):  # noqa: F811
    assert_same(CELLS[kind](7, 19), lambda cell, x: cell(x, cell(x.sin())), torch.randn(*batch, 7))
    assert launches["recurrent_cell", "backward"] == 2


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(("batch", "length", "size"), [(3, 5, 19), (40, 9, 19), (2, 4, 300)])
@pytest.mark.parametrize("kind", STACKS)
def test_a_stack_with_a_state_and_on_packed_input(kind, batch, length, size, launches):  # noqa: F811
    stock, x = STACKS[kind](7, size, 2, bidirectional=True), torch.randn(length, batch, 7)
    state, lengths = torch.randn(4, batch, size), torch.randint(1, length + 1, (batch,))
    assert_same(stock, lambda m, *args: m(*args), x, (state[..., :5], state) if kind == "projected" else state)
    assert_same(stock, lambda m, x: m(pack_padded_sequence(x, lengths, enforce_sorted=False)), x)
    assert launches["recurrent", "backward"] > 0


@pytest.mark.op("recurrent")
@each_dtype
@pytest.mark.only("cpu")
def test_an_rnn_with_masks_and_resets(target, dtype):
    weights, flags = (
        nn.RNN(7, 19, bidirectional=True).parameters(),
        {"mask": holes(4, 9), "reset": torch.rand(4, 9) < 0.3},
    )
    agrees(target, run_layer, torch.randn(4, 9, 7), *weights, cell="rnn_tanh", dtype=dtype, **flags)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("build", [*CELLS.values(), *STACKS.values()])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_gives_torchs_dtypes(build, dtype):
    stock = build(7, 8)
    x = torch.randn((3, 7) if isinstance(stock, nn.RNNCellBase) else (2, 3, 7), dtype=dtype)
    with torch.autocast("cpu"):
        torch.testing.assert_close(patched(stock)(x), stock(x), rtol=0, atol=0.03)


def test_a_cells_errors_name_the_argument():
    cell, x = fastmc.nn.LSTMCell(4, 6), torch.randn(3, 4)
    with pytest.raises(ValueError, match=r"LSTMCell: input has shape \(3, 5\)"):
        cell(torch.randn(3, 5))
    with pytest.raises(ValueError, match=r"hx\[1\] has shape \(2, 6\)"):
        cell(x, (torch.zeros(3, 6), torch.zeros(2, 6)))
    with pytest.raises(TypeError, match="must be a pair"):
        cell(x, torch.zeros(3, 6))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_rnns_and_cells_are_exported_to_onnx(dynamo, tmp_path, monkeypatch):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.tanh, self.relu, self.cell = nn.RNN(4, 5), STACKS["relu"](5, 6), nn.LSTMCell(6, 3)

        def forward(self, x):
            return self.cell(self.relu(self.tanh(x)[0])[0].mean(0))[0]

    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    onnxruntime, stock, x = pytest.importorskip("onnxruntime"), Model().eval(), torch.randn(7, 5, 4)
    axes = (
        {"dynamic_shapes": [dict.fromkeys([0, 1], torch.export.Dim.DYNAMIC)]}
        if dynamo
        else {"dynamic_axes": {"x": [0, 1]}}
    )
    torch.onnx.export(
        patched(stock), (x[:3, :2].clone(),), tmp_path / "model.onnx", input_names=["x"], dynamo=dynamo, **axes
    )
    [got] = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(got), stock(x))
