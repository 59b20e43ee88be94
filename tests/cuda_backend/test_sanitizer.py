"""The kernels on an emulator built with AddressSanitizer, which needs a process of its own."""

import os
import re
import subprocess
import sys

import pytest

from tests.emulator import build

pytestmark = pytest.mark.usefixtures("toolkit")

# Every tiling, ragged edges, odd layouts and empty tensors. bfloat16 addresses memory exactly as float16 does.
SUBSETS = {
    "tests/ops": "ascending and not bfloat16 and (every_option or head_sizes or decoding_with or any_size or empty"
    " or any_strides or incoming_gradient or form_of_mask)",
    "tests/cuda_backend/test_kernels.py": "not descending and not bfloat16 and (every_tiling or splits or a_group"
    " or tall_tiles or clamped or no_heads)",
    "tests/cuda_backend/test_key_bias.py": "not descending and not tall_tiles and not (bfloat16 and full_mask)",
    "tests/cuda_backend/test_offsets.py tests/cuda_backend/test_windows.py": "any_offsets or are_padding or any_stride"
    " or beyond_32_bits",
}


def run_sanitized(*arguments):
    build.build(sanitized=True)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment |= build.sanitizer_environment()
    return subprocess.run([sys.executable, *arguments], cwd=build.ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("tests", SUBSETS)
def test_kernels_stay_within_their_memory(tests):
    result = run_sanitized(
        "-m", "pytest", "-qs", "-pno:cacheprovider", "--target=emulator", *tests.split(), "-k", SUBSETS[tests]
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-5000:]
    assert int(re.search(r"(\d+) passed", result.stdout)[1]) >= 20


@pytest.mark.parametrize("fault", ["global overrun", "shared overrun"])
def test_sanitizer_catches_an_overrun(fault):
    script = (
        "import ctypes, sys\n"
        "source, result = (ctypes.create_string_buffer(2048) for _ in range(2))\n"
        "ctypes.CDLL(sys.argv[1]).run_reversal(source, result, sys.argv[2].encode())"
    )
    assert run_sanitized("-c", script, build.build(sanitized=True), "none").returncode == 0
    result = run_sanitized("-c", script, build.build(sanitized=True), fault)
    assert result.returncode
    assert "AddressSanitizer: heap-buffer-overflow" in result.stderr
