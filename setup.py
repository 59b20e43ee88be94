"""Builds the native modules with ninja. They use no torch header, so torch need not be installed.

CXX, CXXFLAGS and LDFLAGS choose the host compiler and add flags. MAX_JOBS limits parallel jobs.
"""

import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, PlatformError

SOURCES = Path(__file__).resolve().parent / "csrc"
CXX_FLAGS = ["-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra", "-Wno-psabi"]

# Every kernel is compiled once for each of these, and csrc/cpu/module.cpp picks one at run time.
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    INSTRUCTION_SETS["avx512"] = [*INSTRUCTION_SETS["avx2"], "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq"]


@dataclass
class Plan:
    """The commands that build one module."""

    objects: dict[str, tuple[Path, list[str]]]  # name -> source, compiler with its flags
    linker: list[str]


def flags_from(variable: str) -> list[str]:
    return shlex.split(os.environ.get(variable, ""))


def binding_includes() -> list[str]:
    """Python's headers and pybind11's. An offline build can borrow the pybind11 that torch ships."""
    python = Path(sysconfig.get_paths()["include"])
    if not (python / "Python.h").exists():
        raise PlatformError("fastmc needs Python's headers: install them (Debian, Ubuntu: apt install python3-dev)")
    for package in ("pybind11", "torch"):
        if (spec := importlib.util.find_spec(package)) and spec.origin:
            return ["-isystem", str(python), "-isystem", str(Path(spec.origin).parent / "include")]
    raise PlatformError("fastmc needs pybind11 to build: pip install pybind11")


def host_compiler() -> list[str]:
    compiler = flags_from("CXX") or ["c++"]
    if not shutil.which(compiler[0]):
        raise PlatformError(
            f"fastmc needs a C++17 compiler, and {compiler[0]!r} was not found: install GCC or Clang "
            "(Debian, Ubuntu: apt install g++; Fedora: dnf install gcc-c++), or name one in CXX"
        )
    return compiler


def cpu_plan() -> Plan:
    compiler = [*host_compiler(), *CXX_FLAGS, f"-I{SOURCES}", *flags_from("CXXFLAGS")]
    # The baseline objects come first: the linker keeps the first copy of a standard library template.
    objects = {path.stem: (path, [*compiler, *binding_includes()]) for path in sorted(SOURCES.glob("cpu/*.cpp"))}
    for name, flags in INSTRUCTION_SETS.items():
        for path in sorted(SOURCES.glob("cpu/kernels/*.cpp")):
            objects[f"{name}/{path.stem}"] = path, [*compiler, "-ffp-contract=fast", f"-DFASTMC_ISA={name}", *flags]
    return Plan(objects, [*host_compiler(), "-shared", "-pthread", *flags_from("LDFLAGS")])


PLANS = {"_fastmc_cpu": cpu_plan}


def ninja_file(plan: Plan, target: str) -> str:
    def command(words: list[str]) -> str:
        return shlex.join(words).replace("$", "$$")

    lines = [
        "rule compile\n  command = $tool -MD -MF $out.d -c $in -o $out\n  depfile = $out.d\n  deps = gcc",
        "  description = compiling $out",
        "rule link\n  command = $tool $in -o $out\n  description = linking $out",
    ]
    for name, (source, tool) in plan.objects.items():
        escaped = str(source).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")
        lines.append(f"build {name}.o: compile {escaped}\n  tool = {command(tool)}")
    lines.append(f"build {target}: link {' '.join(f'{name}.o' for name in plan.objects)}")
    return "\n".join([*lines, f"  tool = {command(plan.linker)}", ""])


class NinjaBuild(build_ext):  # type: ignore[misc]
    def build_extension(self, extension: Extension) -> None:
        folder, built = Path(self.build_temp) / extension.name, "module.so"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "build.ninja").write_text(ninja_file(PLANS[extension.name](), built))
        if not (ninja := shutil.which("ninja") or shutil.which("ninja", path=sysconfig.get_path("scripts"))):
            raise PlatformError("fastmc needs ninja to build: pip install ninja")
        jobs = os.environ.get("MAX_JOBS") or str(os.cpu_count() or 1)
        if subprocess.run([ninja, "-C", str(folder), "-j", jobs], check=False).returncode:
            raise CompileError(f"{extension.name} did not compile; the compiler's message is above")
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # a running process may have the old file mapped
        shutil.copy(folder / built, target)


setup(
    packages=[*find_packages(include=["fastmc*"]), "fastmc._kernels"],
    ext_modules=[Extension(name, sources=[]) for name in PLANS],
    cmdclass={"build_ext": NinjaBuild},
)
