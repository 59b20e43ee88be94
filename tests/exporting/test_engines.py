"""What the engines other than plain ONNX Runtime do with an exported recurrence."""

import pytest
import torch
from torch.nn.utils import parametrizations
from torch.utils._pytree import tree_leaves

import fastmc
from tests.adapters.patching import needs
from tests.exporting.files import EQUAL, assert_same_at_other_sizes, holes, in_onnx_runtime, onnx_file


class Masked(torch.nn.Module):
    def __init__(self, cell, width=6):
        super().__init__()
        self.rnn = cell(width, width, 2, batch_first=True, bidirectional=True)

    def inputs(self, batch, long, short):
        return torch.randn(batch, long, self.rnn.input_size), holes(batch, long)

    def forward(self, x, mask):
        return dict(zip("yhc", tree_leaves(self.rnn(x, mask=mask)), strict=False))


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize("cell", [fastmc.nn.GRU, fastmc.nn.LSTM])
def test_openvino_obeys_the_mask(cell, dynamo):
    needs("openvino")
    import openvino

    module, core = Masked(cell).eval(), openvino.Core()
    model = core.read_model(onnx_file(module, EQUAL, dynamo))
    engine = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})

    def run(*inputs):
        return [torch.from_numpy(y) for y in engine([x.numpy() for x in inputs]).to_tuple()]

    assert_same_at_other_sizes(run, module)


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_runtime_quantises_an_lstm(dynamo, tmp_path):
    file, module = tmp_path / "float.onnx", Masked(fastmc.nn.LSTM, 96).eval()
    file.write_bytes(onnx_file(module, EQUAL, dynamo))
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(file, small := tmp_path / "int8.onnx")
    assert small.stat().st_size < 0.4 * file.stat().st_size
    inputs = module.inputs(4, 7, 3)
    torch.testing.assert_close(in_onnx_runtime(small.read_bytes())(*inputs)[0], module(*inputs)["y"], rtol=0, atol=0.02)


def test_a_computed_weight_is_exported_as_computed():
    module = Masked(fastmc.nn.GRU).eval()
    parametrizations.weight_norm(module.rnn, "weight_hh_l0").parametrizations.weight_hh_l0.original0.data.mul_(2)
    assert_same_at_other_sizes(in_onnx_runtime(onnx_file(module, EQUAL)), module)
