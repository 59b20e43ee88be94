"""The generated kernels: every operation in the interpreter, and every cell through the compiler."""

import re

import pytest
import torch

from tests.scan.cells import CELLS
from tests.triton_backend.test_generated import check_no_spills


def test_every_operation_in_the_interpreter(interpreted):
    file = "tests/triton_backend/slow/traced_operations.py"
    report = interpreted("-m", "pytest", "-q", "-p", "no:cacheprovider", "--target", "triton", file)
    assert re.search(r"^=* ?\d+ passed(, \d+ warnings?)? in", report, re.MULTILINE), report


@pytest.mark.parametrize("arch", [80, 86, 90])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CELLS)
def test_a_cell_of_128_spills_no_register(fake_gpu, name, dtype, arch):
    check_no_spills(fake_gpu, name, dtype, arch)
