"""Checks that need the interpreter, and so a process of their own."""

import json
import re


def test_bi_attention_moves_at_most_one_and_a_half_times_the_unavoidable_bytes(interpreted):
    counts = json.loads(interpreted("-m", "tests.triton_backend.traffic"))
    assert len(counts) == 4
    for mode, training, moved, unavoidable in counts:
        assert unavoidable <= moved <= 1.5 * unavoidable, (mode, training)


def test_planted_faults_are_caught_and_edge_cases_pass(interpreted):
    files = "tests/triton_backend/planted_faults.py", "tests/triton_backend/edge_cases.py"
    report = interpreted("-m", "pytest", "-q", "-p", "no:cacheprovider", "--target", "triton", *files)
    assert re.search(r"^\d+ passed(, \d+ warnings?)? in", report, re.MULTILINE), report
