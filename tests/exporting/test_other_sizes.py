"""A file that was exported at one size gives the module's numbers at others.

The default ONNX exporter takes about ten seconds a case, so most of its cases are in `slow/`.
"""

import onnx
import pytest
import torch
from torch.nn.attention.bias import causal_lower_right

import fastmc
from tests.exporting import cases, patched_cases
from tests.exporting.files import (
    EQUAL,
    EXPORTERS,
    ONES,
    assert_exports,
    assert_exports_after_patch,
    assert_same_at_other_sizes,
    dynamic_shapes,
    in_onnx_runtime,
    onnx_file,
)

OPS = [cases.Flow, cases.Attention, cases.Varlen, cases.Multihead, cases.Recurrent, cases.Loops, cases.Packed]
MODELS = [cases.BiDAF, cases.DMN, cases.ReCoSa]
PATCHED = [patched_cases.Families, patched_cases.PackedFamilies, patched_cases.Transformer]
# These two exporters share a tracer, so each is tested with only one kind of example.
by_tracing = pytest.mark.parametrize(("exporter", "example"), [("trace", ONES), ("onnx-by-tracing", EQUAL)])


def operators(file):
    return [node.op_type for node in onnx.load_from_string(file).graph.node]


@by_tracing
@pytest.mark.parametrize("case", OPS + MODELS)
def test_ours_by_tracing(case, exporter, example):
    assert_exports(case, exporter, example)


@by_tracing
@pytest.mark.parametrize("case", PATCHED)
def test_patched_by_tracing(case, exporter, example):
    assert_exports_after_patch(case, exporter, example)


def test_a_transformer_that_skips_padding_is_exported_padded():
    with torch.no_grad():  # torch's own encoder would then use nested tensors
        assert_exports_after_patch(patched_cases.Transformer, "onnx-by-tracing", EQUAL, skip_padding=True)


def test_a_patched_coattention_keeps_its_own_result_for_an_empty_sample():
    assert_exports_after_patch(patched_cases.Coattention, "trace", ONES)


@pytest.mark.parametrize("case", [patched_cases.RechubDIEN, patched_cases.DeepCTRDIEN])
def test_a_patched_dien_in_onnx(case):
    assert_exports_after_patch(case, "onnx-by-tracing", EQUAL)


def test_the_default_exporter_runs_masked_layers_on_onnx_s_own_operators():
    module = cases.Recurrent().eval()
    file = onnx_file(module, ONES)
    assert_same_at_other_sizes(in_onnx_runtime(file), module)
    found = operators(file)
    assert (found.count("LSTM"), found.count("GRU"), found.count("Scan")) == (2, 3, 0)


def test_the_default_exporter_keeps_a_loop_and_attention_dynamic():
    assert_exports(cases.Tour, "onnx", EQUAL)


def test_tracing_uses_onnx_s_own_operators_too():
    found = operators(onnx_file(cases.Recurrent().eval(), EQUAL, dynamo=False))
    assert (found.count("LSTM"), found.count("GRU"), found.count("Loop")) == (2, 3, 0)


@pytest.mark.parametrize("case", [cases.Flow, cases.Varlen, cases.Recurrent, cases.Tour])
def test_torch_export_keeps_our_ops_and_dynamic_sizes(case):
    module = case().eval()
    program = torch.export.export(module, module.inputs(*EQUAL), dynamic_shapes=dynamic_shapes(module))
    assert "torch.ops.fastmc." in str(program.graph)
    assert_same_at_other_sizes(program.module(), module)


class OptionsFromLengths(torch.nn.Module):
    def inputs(self, batch, long, short):
        return torch.randn(batch, 2, long, 3), torch.randn(batch, 2, short, 3)

    def forward(self, query, key):
        rows, columns = query.shape[2], key.shape[2]
        return cases.named(
            bias=fastmc.masked_attention(query, key, key, causal_lower_right(rows, columns)),
            window=fastmc.masked_attention(query, key, key, window_size=(columns // 2, 1)),
            scale=fastmc.masked_attention(query, key, key, scale=1 / columns),
        )


@by_tracing
def test_options_that_follow_from_lengths(exporter, example):
    module = OptionsFromLengths().eval()
    assert_same_at_other_sizes(EXPORTERS[exporter](module, example), module)
