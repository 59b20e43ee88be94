"""How setup.py reads FASTMC_CUDA, CUDA_HOME and TORCH_CUDA_ARCH_LIST. Nothing is compiled."""

import runpy
from unittest import mock

import pytest
from setuptools.errors import PlatformError

from tests.emulator.build import ROOT


@pytest.fixture
def configure(monkeypatch, tmp_path):
    """Runs setup.py beside a stand-in for nvcc. Returns the modules to build, and its `cuda_plan`."""

    def configure(release="13.0", **variables):
        if release:
            (tmp_path / "bin").mkdir()
            (tmp_path / "bin" / "nvcc").write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V'\n")
            (tmp_path / "bin" / "nvcc").chmod(0o755)
        for name, value in {"FASTMC_CUDA": "", "TORCH_CUDA_ARCH_LIST": "", "CUDA_HOME": tmp_path, **variables}.items():
            monkeypatch.setenv(name, str(value))
        with mock.patch("setuptools.setup") as setup, mock.patch("setuptools.find_packages", return_value=[]):
            names = runpy.run_path(str(ROOT / "setup.py"))
        return [extension.name for extension in setup.call_args.kwargs["ext_modules"]], names["cuda_plan"]

    return configure


@pytest.mark.parametrize(
    ("choice", "release", "built"),
    [("", "13.0", True), ("auto", "12.4", True), ("auto", "11.5", False), ("", None, False), ("0", "13.0", False)],
)
def test_the_module_is_built_if_it_can_be_and_is_not_refused(configure, choice, release, built):
    assert configure(release, FASTMC_CUDA=choice)[0] == ["_fastmc_cpu", "_fastmc_cuda"][: 1 + built]


@pytest.mark.parametrize(
    ("requested", "codes"),
    [
        ("", "sm_75 sm_80 sm_90 compute_90"),
        ("8.6", "sm_86"),
        ("9.0a;9.0 12.0+PTX", "sm_90 sm_120 compute_120"),
        ("6.1 7.0 Ampere", "sm_80 sm_86 compute_86"),
    ],
)
def test_architectures(configure, requested, codes):
    _, plan = configure(TORCH_CUDA_ARCH_LIST=requested)
    _, command = plan().objects["float16"]
    assert [flag.rpartition("=")[2] for flag in command if flag.startswith("-gencode")] == codes.split()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"FASTMC_CUDA": "yes"}, "must be auto, 1 or 0"),
        ({"FASTMC_CUDA": "1", "release": None}, "nvcc was not found"),
        ({"FASTMC_CUDA": "1", "release": "11.5"}, "CUDA 12 or newer"),
        ({"TORCH_CUDA_ARCH_LIST": "sm_90"}, "must look like 8.6"),
        ({"TORCH_CUDA_ARCH_LIST": "7.0"}, "needs 7.5 or newer"),
    ],
)
def test_a_wrong_setting_is_explained(configure, settings, message):
    with pytest.raises(PlatformError, match=message):
        configure(**settings)[1]()
