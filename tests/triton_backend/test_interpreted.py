"""Checks that need the interpreter, and so a process of their own."""

import json
import re

import pytest
import torch


def test_bi_attention_moves_at_most_one_and_a_half_times_the_unavoidable_bytes(interpreted):
    counts = json.loads(interpreted("-m", "tests.triton_backend.traffic"))
    assert len(counts) == 4
    for mode, training, moved, unavoidable in counts:
        assert unavoidable <= moved <= 1.5 * unavoidable, (mode, training)


def test_planted_faults_are_caught_and_edge_cases_pass(interpreted):
    files = [f"tests/triton_backend/{name}.py" for name in ("planted_faults", "edge_cases", "traced_cells")]
    report = interpreted("-m", "pytest", "-q", "-p", "no:cacheprovider", "--target", "triton", *files)
    assert re.search(r"^=* ?\d+ passed(, \d+ warnings?)? in", report, re.MULTILINE), report


AS_SHIPPED = """
import pytest, torch, fastmc
args = torch.randn(2, 5, 8), torch.randn(2, 3, 8), torch.randn(24)
with fastmc.use_backend("reference"):
    expected = fastmc.bi_attention(*args)
with fastmc.use_backend("triton"):
    torch.testing.assert_close(fastmc.bi_attention(*args), expected)
    with pytest.raises(ValueError, match="wrong numbers in bfloat16"):
        fastmc.bi_attention(*(x.bfloat16() for x in args))
print("done")
"""


@pytest.mark.skipif(torch.__version__ < "2.12", reason="Triton 3.6 needs repairs under NumPy 2.4")
def test_unrepaired_interpreter_runs_float32_and_refuses_bfloat16(interpreted):
    assert interpreted("-c", AS_SHIPPED) == "done\n"
