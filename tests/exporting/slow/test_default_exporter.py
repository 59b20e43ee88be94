"""The rest of the cases under `torch.export`, on which the default ONNX exporter builds. They take some minutes."""

from functools import partial

import pytest

from tests.exporting import cases, patched_cases
from tests.exporting.files import EQUAL, ONES, OTHERS, Sizes, assert_exports, assert_exports_after_patch

MODELS = [cases.BiDAF, cases.DMN, cases.ReCoSa]


@pytest.mark.parametrize("case", [cases.Flow, cases.Varlen, cases.Loops, *MODELS])
def test_onnx_from_sizes_of_one(case):
    assert_exports(case, "onnx", ONES)


@pytest.mark.parametrize("case", [cases.Attention, cases.Multihead, cases.DMN])
def test_onnx_from_equal_lengths(case):
    assert_exports(case, "onnx", EQUAL)


@pytest.mark.parametrize("case", [patched_cases.Families, patched_cases.Transformer])
def test_onnx_of_patched_models(case):
    assert_exports_after_patch(case, "onnx", EQUAL)


@pytest.mark.parametrize(
    ("gru_type", "exporter"), [("AGRU", "onnx"), ("AIGRU", "onnx-by-tracing"), ("GRU", "onnx-by-tracing")]
)
def test_each_kind_of_deepctr_dien(gru_type, exporter):
    assert_exports_after_patch(partial(patched_cases.DeepCTRDIEN, gru_type), exporter, EQUAL)


@pytest.mark.parametrize("case", [cases.Attention, cases.Multihead, *MODELS])
def test_exported_program(case):
    others = [*OTHERS, Sizes(5, 5, 5)]
    if case is cases.Multihead:  # With a mask for each head, torch refuses a batch of one, for its own module too.
        others = [sizes for sizes in others if sizes.batch > 1]
    assert_exports(case, "program", EQUAL, others)
