"""Inspects the machine code and the resource use of the kernels in the installed module."""

import os
import re
import subprocess
import sys

import pytest
import torch

from fastmc.backends.cuda import runtime
from tests.cuda_backend import binary
from tests.emulator import build


@pytest.fixture(autouse=True)
def module():
    """Wherever nvcc is, the module must have been built, unless that was switched off."""
    if not build.nvcc():
        pytest.skip("nvcc was not found, so the CUDA module is not built")
    if os.environ.get("FASTMC_CUDA") == "0":
        pytest.skip("FASTMC_CUDA=0 leaves out the CUDA module")
    if not binary.tools():
        pytest.skip("neither the toolkit nor Triton has cuobjdump")
    return runtime.module()


def architectures(module, kind="sm"):
    return {int(number) for number in re.findall(rf"{kind}_(\d+)", module.ARCHITECTURES)}


def test_it_holds_the_architectures_that_it_names(module):
    assert architectures(module)
    assert {int(n) for n in re.findall(r"sm_(\d+)\.cubin", binary.dump("-lelf"))} == architectures(module)
    assert {int(n) for n in re.findall(r"sm_(\d+)\.ptx", binary.dump("-lptx"))} == architectures(module, "compute")


def test_each_architecture_has_every_kernel(module):
    assert set(binary.resources()) == {
        (number, *kernel)
        for number in architectures(module)
        for kernel in binary.launch_shapes()
        if number >= 80 or kernel[0] == "fma"
    }


def test_half_kernels_use_tensor_cores_and_float32_ones_do_not():
    listings = binary.by_kernel(binary.dump("-sass"))
    assert listings.keys() == binary.resources().keys()
    for kernel, code in listings.items():
        product = {"float16": "HMMA.16816.F32 ", "bfloat16": "HMMA.16816.F32.BF16 "}.get(kernel.arithmetic)
        if product:
            assert all(name in code for name in (product, "LDSM.16.M88.4", "LDSM.16.MT88.4")), kernel
        else:
            assert "HMMA" not in code, kernel
        assert re.search(r"LDGSTS\S*\.128" if kernel.architecture >= 80 else r"LDG\S*\.128", code), kernel
        # BAR.RED is a block's vote, and touches no memory.
        assert not re.search(r"(?<!BAR\.)\b(ATOM[GS]?|REDG?)\.", code), f"{kernel} would not be deterministic"


def test_nothing_spills():
    assert binary.resources()
    assert {kernel: used for kernel, used in binary.resources().items() if used["STACK"] or used["LOCAL"]} == {}


def test_every_kernel_fits_sm_86_and_the_fma_ones_sm_75():
    for kernel, used in binary.resources().items():
        threads, dynamic = binary.launch_shapes()[kernel[1:]]
        # From sm_90 on, the figure includes the kilobyte that the system reserves beyond a block's limit.
        static = max(used["SHARED"] - 1024, 0) if kernel.architecture >= 90 else used["SHARED"]
        assert static == 0, kernel  # so dynamic shared memory alone decides how many blocks fit
        assert dynamic <= (64 if kernel.arithmetic == "fma" else 99) * 1024, kernel
        assert used["REG"] * threads <= 65536, kernel


def test_it_neither_needs_nor_exports_a_cuda_or_torch_symbol(module):
    needed = re.findall(r"NEEDED.*\[(.*)\]", subprocess.check_output(["readelf", "-d", module.__file__], text=True))
    assert "libc.so.6" in needed
    assert not [name for name in needed if re.search("cuda|torch|c10", name)]
    symbols = subprocess.check_output(["nm", "-Dj", module.__file__], text=True).split()
    assert "PyInit__fastmc_cuda" in symbols
    assert not [name for name in symbols if re.match("_*cuda", name)]


@pytest.mark.skipif(torch.cuda.is_available(), reason="a device is present")
class TestWithoutADevice:
    def test_info_says_so(self):
        info = subprocess.check_output([sys.executable, "-m", "fastmc", "info"], env=os.environ | {"COLUMNS": "200"})
        assert re.search(rb"built with CUDA .* no device is present", info)

    def test_the_real_runtime_reports_it(self, module):
        with pytest.raises(RuntimeError, match=r"failed: .*(driver|device)"):
            module.probe(0)
