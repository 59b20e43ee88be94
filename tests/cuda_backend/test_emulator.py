"""The emulator notices planted faults, and its fragment layouts agree with CuTe's."""

import ctypes
import importlib.util
import subprocess
from pathlib import Path

import pytest
import torch

from tests.emulator import build

each_order = pytest.mark.parametrize("reverse", [False, True], ids=["ascending", "descending"])


def run_reversal(emulator, fault, reverse=False):
    """Run planted_faults.cu. Returns its error, and whether its result is right."""
    emulator.reset(reverse=reverse)
    tiles = torch.arange(512.0).view(2, 256)
    output = torch.zeros_like(tiles)
    run = emulator.library.run_reversal
    run.argtypes, run.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p], ctypes.c_char_p
    error = run(tiles.data_ptr(), output.data_ptr(), fault.encode()).decode()
    return error, torch.equal(output, tiles.flip(1))


@each_order
def test_a_correct_kernel_passes(emulator, reverse):
    assert run_reversal(emulator, "none", reverse) == ("", True)


@each_order
@pytest.mark.parametrize("fault", ["missing barrier after the copy", "missing barrier before reuse", "missing wait"])
def test_a_race_spoils_the_result(emulator, fault, reverse):
    assert run_reversal(emulator, fault, reverse) == ("", False)


@each_order
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("shared overrun", "a write beyond the block's shared memory"),
        ("short shared memory", "an access beyond the block's shared memory"),
        ("misaligned copy", "a misaligned address in global memory"),
        ("abandoned copy", "copies that it never waited for"),
        ("divergent shuffle", "the lanes of a warp diverged"),
        ("early exit", "a warp ended while others wait"),
        ("no opt-in", "more shared memory than the kernel has asked for"),
        ("empty grid", "an invalid grid"),
    ],
)
def test_a_fault_fails_the_launch_and_the_next_one_works(emulator, fault, message, reverse):
    assert message in run_reversal(emulator, fault, reverse)[0]
    assert run_reversal(emulator, "none", reverse) == ("", True)


def test_the_two_orders_differ(emulator):
    assert [run_reversal(emulator, "second warp reads early", reverse)[1] for reverse in (False, True)] == [True, False]


@pytest.mark.usefixtures("toolkit")
def test_layouts_equal_cutes(tmp_path):
    if not (spec := importlib.util.find_spec("cutlass_library")):
        pytest.skip("CuTe's headers are missing: pip install --no-deps nvidia-cutlass")
    includes = [*build.cuda_includes(), "-isystem", Path(spec.origin).parent / "source" / "include"]
    program = tmp_path / "check"
    subprocess.run([build.COMPILER, "-std=c++17", *includes, build.HERE / "cute_check.cpp", "-o", program], check=True)
    lines = [line.split() for line in subprocess.check_output([program], text=True).splitlines()]
    results = {name: (int(compared), int(differing)) for name, compared, differing in lines}
    assert results.pop("mismatched")[1] > 0
    sizes = {"ldmatrix": 256, "ldmatrix.trans": 256}
    for dtype in ("float16", "bfloat16"):
        sizes |= {f"{dtype}.a": 256, f"{dtype}.b": 128, f"{dtype}.c": 128}
    assert results == {name: (size, 0) for name, size in sizes.items()}
