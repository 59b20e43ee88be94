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
            codes = "sm_75 sm_80 sm_86 sm_87 sm_89 sm_90" + " sm_100 sm_110 sm_120" * (release == "13.0")
            banner = f"Cuda compilation tools, release {release}, V"
            scripts = {"nvcc": f'[ "$1" = --version ] && echo {banner} || echo {codes}', "nvidia-smi": "echo 8.9"}
            for name, script in scripts.items():
                (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
                (tmp_path / "bin" / name).chmod(0o755)
            monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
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
    ("release", "requested", "codes"),
    [
        ("13.0", "", "sm_75 sm_80 sm_90 sm_100 sm_120 compute_120"),
        ("12.4", "", "sm_75 sm_80 sm_90 compute_90"),
        ("13.0", "8.6", "sm_86"),
        ("13.0", "9.0a;9.0 12.0+PTX", "sm_90 sm_120 compute_120"),
        ("13.0", "6.1 7.0 Ampere", "sm_80 sm_86 compute_86"),
        ("13.0", "Pascal;Volta+Tegra;Ampere+Tegra;Blackwell+Tegra;Rubin", "sm_87 sm_100 sm_110 compute_100"),
        ("13.0", "native", "sm_89"),
    ],
)
def test_architectures(configure, release, requested, codes):
    _, plan = configure(release, TORCH_CUDA_ARCH_LIST=requested)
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
