"""What the exporters refuse, and how exported files behave apart from giving the right numbers."""

import subprocess
import sys
import threading
import warnings

import pytest
import torch

import fastmc
from fastmc import nn, private
from tests.exporting import cases
from tests.exporting.files import EQUAL, EXPORTERS, ONES, onnx_file, traced
from tests.nn.comparing import assert_close, results


class Calling(torch.nn.Module):
    """`function(x)` for one input [batch,long,4]."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def inputs(self, batch, long, _):
        return (torch.randn(batch, long, cases.WIDTH),)

    def forward(self, x):
        return cases.named(result=self.function(x))


def test_a_traced_file_loads_without_fastmc(tmp_path):
    module = cases.Tour().eval()
    torch.jit.save(traced(module, EQUAL), tmp_path / "model.pt")
    inputs = module.inputs(4, 7, 3)
    torch.save((inputs, module(*inputs)), tmp_path / "case.pt")
    script = (
        "import sys, torch; inputs, expected = torch.load('case.pt'); "
        "torch.testing.assert_close(torch.jit.load('model.pt')(*inputs), expected); assert 'fastmc' not in sys.modules"
    )
    subprocess.run([sys.executable, "-W", "ignore", "-c", script], cwd=tmp_path, check=True)


def test_a_traced_module_trains():
    module = cases.Tour().eval()
    inputs = module.inputs(4, 7, 3)
    assert_close(
        results(torch.jit.trace(module, module.inputs(*EQUAL), strict=False), *inputs), results(module, *inputs)
    )


def test_our_checks_raise_no_tracer_warnings():
    module = cases.Tour().eval()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fastmc.tracing.ignore_warnings_from_checks()
        torch.jit.trace(module, module.inputs(*EQUAL), strict=False, check_trace=False)
    assert [x.filename for x in caught if x.category is torch.jit.TracerWarning] == []


@pytest.mark.parametrize("exporter", ["trace", "onnx-by-tracing"])
def test_a_file_clamps_lengths(exporter):
    module = cases.Recurrent().eval()
    exported, (x, mask, _, state) = EXPORTERS[exporter](module, EQUAL), module.inputs(2, 5, 0)
    assert_close(exported(x, mask, torch.tensor([9, -1]), state), exported(x, mask, torch.tensor([5, 0]), state))


@pytest.mark.parametrize("exporter", ["onnx", "trace"])
def test_a_cache_is_refused(exporter):
    module = Calling(lambda x: nn.KVCache(8).append(x, x)[0])
    with pytest.raises(Exception, match="KVCache: a cache cannot be exported"):
        EXPORTERS[exporter](module, EQUAL)


def test_the_default_exporter_refuses_a_packed_sequence():
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"LSTM: input is a PackedSequence.*dynamo=False"):
        onnx_file(cases.Packed().eval(), EQUAL)


def test_an_empty_example_is_refused():
    with pytest.raises(ValueError, match="trilinear_similarity: query is empty in the example"):
        torch.jit.trace(nn.TrilinearSimilarity(4), (torch.randn(2, 3, 4), torch.randn(2, 0, 4)))


def test_a_size_that_torch_has_fixed_at_one_is_refused():
    def attend(x):
        return fastmc.masked_attention(x, x, x if x.shape[0] == 1 else x * 1)

    with pytest.raises(torch.onnx.OnnxExporterError, match="fixed axis 0 of query at 1"):
        onnx_file(Calling(attend), ONES)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_torch_export_records_a_mask_beside_a_projection(dtype):
    lstm, x = nn.LSTM(4, 3, proj_size=2, dtype=dtype), torch.randn(5, 2, 4, dtype=dtype)
    program, lengths = torch.export.export(lstm, (x,), {"mask": torch.tensor([5, 2])}), torch.tensor([1, 4])
    torch.testing.assert_close(program.module()(x, mask=lengths), lstm(x, mask=lengths))


def test_another_thread_computes_as_usual_during_an_export():
    gru, x, found = nn.GRU(4, 3), torch.randn(5, 2, 4), []

    def with_a_bystander(example):
        thread = threading.Thread(target=lambda: found.append(gru(x)))
        thread.start()
        thread.join()
        return example + 1

    onnx_file(Calling(with_a_bystander), EQUAL)
    assert_close(found, [gru(x)])


def test_without_torch_s_scan_the_loop_is_unrolled(monkeypatch):
    def body(total, step, weight):
        return [total + step * weight] * 2

    monkeypatch.setattr(private, "_HAS_SCAN", False)
    steps = torch.randn(5, 2)
    totals = steps.cumsum(0) * 3
    assert_close(private.scan(body, torch.zeros(2), [steps], [torch.tensor(3.0)]), [totals[-1], totals])
