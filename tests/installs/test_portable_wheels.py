"""The wheels of scripts/wheels install and work on a machine that has no compiler.

They are built from the committed tree, unless FASTMC_WHEELS names a folder that holds them already.
"""

import os
import platform
import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from fastmc import __version__
from tests.installs.commands import ONE_ARCHITECTURE, ROOT, run

MODULES = {"cpu": {"_fastmc_cpu"}, "cu130": {"_fastmc_cpu", "_fastmc_cuda"}}  # by local version label
SYSTEM_LIBRARIES = {"ld-linux-x86-64", "libc", "libdl", "libgcc_s", "libm", "libpthread", "librt"}

pytestmark = [
    pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64"),
    pytest.mark.parametrize("label", MODULES),
]


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    if folder := os.environ.get("FASTMC_WHEELS"):
        return Path(folder).resolve()
    if not shutil.which("micromamba"):
        pytest.skip("needs micromamba")
    clone = tmp_path_factory.mktemp("clone")
    run("git", "clone", ROOT, clone, cwd=ROOT)
    run(clone / "scripts" / "wheels", cwd=clone, PYTHON=sys.executable, **ONE_ARCHITECTURE)
    return clone / "dist"


@pytest.fixture
def wheel(dist, label):
    python = f"cp{sys.version_info.major}{sys.version_info.minor}"
    return dist / f"fastmc-{__version__}+{label}-{python}-{python}-manylinux_2_28_x86_64.whl"


def test_wheel_bundles_no_library_and_needs_only_the_systems(wheel, label, tmp_path):
    """In particular it has no OpenMP runtime, which would start a second thread pool beside torch's."""
    zipfile.ZipFile(wheel).extractall(tmp_path)
    binaries = list(tmp_path.rglob("*.so*"))
    assert {path.name.split(".")[0] for path in binaries} == MODULES[label]
    for path in binaries:
        dynamic_section = run("readelf", "--dynamic", path, cwd=tmp_path)
        needed = set(re.findall(r"\(NEEDED\).*\[(.+?)\.so", dynamic_section))
        assert {"libc"} <= needed <= SYSTEM_LIBRARIES
        assert "PATH)" not in dynamic_section  # an RPATH or RUNPATH would name a folder of the build machine
        exported = run("nm", "--dynamic", "--defined-only", "--format=just-symbols", path, cwd=tmp_path)
        assert exported.split() == [f"PyInit_{path.name.split('.')[0]}"]


def test_wheel_passes_the_check_without_a_compiler(wheel, label, tmp_path):
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)

    def run_in_venv(*command, **options):
        return run(*command, cwd=tmp_path, PATH=str(tmp_path / "venv" / "bin"), **options)

    run_in_venv("pip", "install", "--no-compile", "--only-binary", ":all:", wheel)
    assert f"Version: {__version__}+{label}" in run_in_venv("pip", "show", "fastmc")

    info = dict(line.split(maxsplit=1) for line in run_in_venv("fastmc", "info").splitlines() if " " in line)
    assert "baseline" in info["cpu"]
    assert ("sm_80" if label == "cu130" else "not built") in info["cuda"]
    assert " 0 failed" in run_in_venv("fastmc", "check")

    # The module's C++ runtime is not the one that torch loads, and an exception must still reach Python.
    refused = run_in_venv("fastmc", "info", succeeds=False, FASTMC_CPU_ISA="unknown")
    assert "ValueError: FASTMC_CPU_ISA: the instruction set 'unknown'" in refused
    shutil.rmtree(tmp_path / "venv")  # several gigabytes
