"""Builds the committed tree from source in each way that users do. scripts/test-installs runs these tests."""

import platform
import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from tests.installs.commands import ONE_ARCHITECTURE, ROOT, run

NO_NVCC = {"CUDA_HOME": "/nonexistent"}


def install(source, folder, **variables):
    """Install fastmc alone into `folder`. Its dependencies, such as torch, come from the running environment."""
    pip = sys.executable, "-m", "pip", "install", "--no-deps", "--no-cache-dir"
    run(*pip, "--target", folder, source, cwd=folder.parent, **variables)
    return folder


def use(folder, *arguments, launcher=()):
    """Run Python on the installation in `folder`, after checking that it imports nothing from the checkout."""
    where = "import fastmc, _fastmc_cpu; print(fastmc.__file__, _fastmc_cpu.__file__)"
    found = run(sys.executable, "-c", where, cwd=folder.parent, PYTHONPATH=str(folder)).split()[-2:]
    assert all(Path(path).is_relative_to(folder) for path in found)
    return run(*launcher, sys.executable, *arguments, cwd=folder.parent, PYTHONPATH=str(folder))


@pytest.fixture(scope="session")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a folder with spaces")
    run("git", "clone", ROOT, folder, cwd=ROOT)
    return folder


@pytest.fixture(scope="session")
def wheel(clone):
    """A wheel built from the sdist, in an environment without torch. It has the CUDA module if nvcc is installed."""
    run(sys.executable, "-m", "build", cwd=clone, **ONE_ARCHITECTURE)
    [built] = clone.glob("dist/*.whl")
    return built


@pytest.fixture(scope="session")
def from_wheel(wheel, tmp_path_factory):
    return install(wheel, tmp_path_factory.mktemp("wheel") / "site")


def test_wheel_holds_the_package_and_nothing_else(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    modules = {"_fastmc_cpu", "_fastmc_cuda"} if shutil.which("nvcc") else {"_fastmc_cpu"}
    assert {name.split("/")[0].split(".")[0].split("-")[0] for name in names} == {"fastmc", *modules}
    assert {f"fastmc/_kernels/{path.name}" for path in ROOT.glob("kernels/*.py")} <= set(names)
    assert any(name.endswith("/LICENSE") for name in names)


def test_wheel_passes_the_check_and_trains(from_wheel):
    assert " 0 failed" in use(from_wheel, from_wheel / "bin" / "fastmc", "check")
    assert ("sm_80" in use(from_wheel, "-m", "fastmc", "info")) == bool(shutil.which("nvcc"))
    assert "generated" in use(from_wheel, "-m", "fastmc", "train", "dmn", "--epochs", "1", "--out", "run")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")
@pytest.mark.parametrize(("processor", "expected"), [("Nehalem", "baseline"), ("Haswell", "avx2")])
def test_older_processor_gets_its_own_instruction_set(from_wheel, processor, expected):
    code = (
        "from fastmc.cli import main; from fastmc.backends import cpu; print('runs', cpu.describe()); main(['check'])"
    )
    # Under qemu, NumPy's OpenBLAS can choose instructions that the emulated processor lacks.
    launcher = "env", f"OPENBLAS_CORETYPE={processor}", "qemu-x86_64", "-cpu", processor
    output = use(from_wheel, "-c", code, launcher=launcher)
    assert f"runs {expected} " in output
    assert " 0 failed" in output


def test_same_wheel_on_the_oldest_torch_with_and_without_triton(wheel, tmp_path):
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    pip, command = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/fastmc"
    run(pip, "install", "torch==2.11.*", wheel, cwd=tmp_path)
    assert "Triton 3.6" in run(command, "info", cwd=tmp_path)
    run(pip, "uninstall", "--yes", "triton", cwd=tmp_path)
    info = run(command, "info", cwd=tmp_path)
    assert re.search(r"(?m)^torch +2\.11", info)
    assert re.search(r"(?m)^triton +Triton is not installed$", info)
    assert " 0 failed" in run(command, "check", cwd=tmp_path)
    shutil.rmtree(tmp_path / "venv")  # several gigabytes


def test_git_url_without_nvcc(tmp_path):
    folder = install(f"git+{ROOT.as_uri()}", tmp_path / "site", **NO_NVCC)
    assert not list(folder.glob("_fastmc_cuda*"))
    assert " 0 failed" in use(folder, "-m", "fastmc", "check")


@pytest.mark.skipif(not shutil.which("clang++"), reason="needs Clang")
def test_clang_build_passes_the_check(tmp_path):
    folder = install(f"git+{ROOT.as_uri()}", tmp_path / "site", CXX="clang++", **NO_NVCC)
    assert " 0 failed" in use(folder, "-m", "fastmc", "check")


def test_without_a_compiler_the_message_says_what_to_install(clone, tmp_path):
    pip = sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path, clone
    assert "apt install g++" in run(*pip, cwd=tmp_path, succeeds=False, PATH=str(tmp_path), **NO_NVCC)
