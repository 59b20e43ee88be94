"""Builds the native modules with ninja. They use no torch header, so torch need not be installed.

CXX, CXXFLAGS and LDFLAGS choose the host compiler and add flags. MAX_JOBS limits parallel jobs.
FASTMC_CUDA, CUDA_HOME and TORCH_CUDA_ARCH_LIST control the CUDA module; see docs/cuda.md.
"""

import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, PlatformError

SOURCES = Path(__file__).resolve().parent / "csrc"
CXX_FLAGS = ["-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra", "-Wno-psabi"]

# The kernels are vectorised by hand, and GCC 12 can crash when its SLP vectoriser works on them too.
KERNEL_FLAGS = ["-ffp-contract=fast", "-fno-tree-slp-vectorize"]

# Every kernel is compiled once for each of these, and csrc/cpu/runtime/module.cpp picks one at run time.
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    INSTRUCTION_SETS["avx512"] = [*INSTRUCTION_SETS["avx2"], "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq"]

OLDEST_NVCC = 12
OLDEST_ARCHITECTURE = 75
DEFAULT_ARCHITECTURES = "7.5 8.0 9.0 10.0 12.0+PTX"
NAMED_ARCHITECTURES = {
    **dict.fromkeys(
        ["Kepler", "Kepler+Tesla", "Maxwell", "Maxwell+Tegra", "Pascal", "Volta", "Volta+Tegra"], ""
    ),  # too old
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 12.0+PTX",
    "Blackwell+Tegra": "11.0",
    "Rubin": "10.7+PTX",
}


class Compilation(NamedTuple):
    source: Path
    command: list[str]  # the compiler and its flags


@dataclass
class BuildPlan:
    """The commands that build one module."""

    objects: dict[str, Compilation]  # by the object file's name, in link order
    linker: list[str]


def flags_from(variable: str) -> list[str]:
    return shlex.split(os.environ.get(variable, ""))


def binding_includes() -> list[str]:
    """The include flags for Python and pybind11. Without pybind11, an offline build uses the copy that torch ships."""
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


def extra_flags(kernel: Path) -> list[str]:
    """The table of cells is made from whatever headers their folder holds."""
    headers = sorted(SOURCES.glob("cpu/recurrent/cells/*.h")) if kernel.name == "cell_table.cpp" else []
    return [word for header in headers for word in ("-include", str(header))]


def cpu_plan() -> BuildPlan:
    compiler = [*host_compiler(), *CXX_FLAGS, f"-I{SOURCES}", *flags_from("CXXFLAGS")]
    # The linker uses the first copy that it meets of each standard library template. The baseline objects must come
    # first, or code for an older processor could call a copy that was compiled with AVX instructions.
    binding = [*compiler, *binding_includes()]
    runtime = sorted(SOURCES.glob("cpu/runtime/*.cpp"))
    objects = {path.stem: Compilation(path, binding) for path in runtime}
    for name, flags in INSTRUCTION_SETS.items():
        command = [*compiler, *KERNEL_FLAGS, f"-DFASTMC_ISA={name}", *flags]
        for path in sorted({*SOURCES.glob("cpu/**/*.cpp")} - {*runtime}):
            objects[f"{name}/{path.parent.name}/{path.stem}"] = Compilation(path, command + extra_flags(path))
    return BuildPlan(objects, [*host_compiler(), "-shared", "-pthread", *flags_from("LDFLAGS")])


def find_nvcc() -> str:
    """Look for nvcc in CUDA_HOME if that is set, and otherwise on PATH and in /usr/local/cuda."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    folders = [f"{home}/bin"] if home else [*os.get_exec_path(), "/usr/local/cuda/bin"]
    if not (nvcc := shutil.which("nvcc", path=os.pathsep.join(folders))):
        raise PlatformError(f"nvcc was not found {f'in {folders[0]}' if home else 'on PATH'}: set CUDA_HOME")
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False).stdout
    if not (release := re.search(r"release (\d+)", banner)) or int(release[1]) < OLDEST_NVCC:
        raise PlatformError(f"{nvcc} is not from CUDA {OLDEST_NVCC} or newer: set CUDA_HOME")
    return nvcc


def wants_cuda() -> bool:
    choice = os.environ.get("FASTMC_CUDA") or "auto"
    if choice not in ("auto", "1", "0"):
        raise PlatformError(f"FASTMC_CUDA is {choice!r}, but must be auto, 1 or 0")
    if choice != "auto":
        return choice == "1"
    try:
        find_nvcc()
    except PlatformError as reason:
        print(f"fastmc is built without its CUDA module, as {reason}", file=sys.stderr)
        return False
    return True


def words_printed_by(*command: str) -> list[str]:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


def cuda_architectures(nvcc: str) -> dict[int, bool]:
    """Map each compute capability in TORCH_CUDA_ARCH_LIST, such as 90, to whether its PTX is embedded too."""
    requested = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip() or DEFAULT_ARCHITECTURES
    names = re.split(r"[\s;,]+", requested)
    if requested == "native":
        if not shutil.which("nvidia-smi"):
            raise PlatformError(
                "TORCH_CUDA_ARCH_LIST is 'native', but nvidia-smi was not found: list the architectures"
            )
        names = words_printed_by("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    chosen: dict[int, bool] = {}
    for entry in " ".join(NAMED_ARCHITECTURES.get(name, name) for name in names).split():
        # A suffix, as in 9.0a, is dropped, since the kernels use none of the instructions that it enables.
        if not (parts := re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry)):
            raise PlatformError(f"TORCH_CUDA_ARCH_LIST holds {entry!r}, but entries must look like 8.6 or 9.0+PTX")
        # Container images often list older GPUs for torch. They are skipped, and fall back to stock torch at run time.
        if (capability := int(parts[1] + parts[2])) >= OLDEST_ARCHITECTURE:
            chosen[capability] = chosen.get(capability, False) or bool(parts[3])
    if not chosen:
        raise PlatformError(f"TORCH_CUDA_ARCH_LIST is {requested!r}, but fastmc needs 7.5 or newer, or FASTMC_CUDA=0")
    # For a GPU that is newer than the toolkit, the driver compiles the PTX of the newest architecture before it.
    known = [int(code[3:]) for code in words_printed_by(nvcc, "--list-gpu-code") if code[3:].isdigit()]
    for capability in chosen.keys() - known:
        del chosen[capability]
        chosen[max(number for number in known if number < capability)] = True
    return dict(sorted(chosen.items()))


def cuda_plan() -> BuildPlan:
    nvcc = [find_nvcc(), "--forward-unknown-to-host-compiler", *(f"-ccbin={name}" for name in flags_from("CXX")[-1:])]
    architectures = cuda_architectures(nvcc[0])
    codes = {f"sm_{number}": number for number in architectures}
    codes |= {f"compute_{number}": number for number, with_ptx in architectures.items() if with_ptx}
    targets = [f"-gencode=arch=compute_{number},code={code}" for code, number in codes.items()]
    flags = [*CXX_FLAGS, f"-I{SOURCES}"]
    objects = {path.stem: Compilation(path, [*nvcc, *flags, *targets]) for path in sorted(SOURCES.glob("cuda/*.cu"))}
    objects |= {path.stem: Compilation(path, [*nvcc, *flags]) for path in sorted(SOURCES.glob("cuda/*.cpp"))}
    # The host compiler builds the bindings, which need no CUDA header, because nvcc mangles the quotes in this macro.
    binding = [*binding_includes(), f'-DFASTMC_ARCHITECTURES="{" ".join(codes)}"', *flags_from("CXXFLAGS")]
    objects["module"] = Compilation(SOURCES / "cuda" / "module.cpp", [*host_compiler(), *flags, *binding])
    # The CUDA runtime is linked statically with its symbols hidden, so that calls never resolve to the one that torch
    # loads, which may be of another version.
    linking = ["-shared", "--cudart=static", "--no-device-link", "-Xlinker=--exclude-libs=ALL"]
    return BuildPlan(objects, [*nvcc, *linking, *flags_from("LDFLAGS")])


PLANS = {"_fastmc_cpu": cpu_plan, "_fastmc_cuda": cuda_plan}


def ninja_file(plan: BuildPlan, target: str) -> str:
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
    def build_extensions(self) -> None:
        # An earlier build may have left a module that is now switched off, and it must not end up in the wheel.
        for name in PLANS.keys() - {extension.name for extension in self.extensions}:
            Path(self.build_lib, self.get_ext_filename(name)).unlink(missing_ok=True)
        super().build_extensions()

    def build_extension(self, extension: Extension) -> None:
        folder, built = Path(self.build_temp) / extension.name, "module.so"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "build.ninja").write_text(ninja_file(PLANS[extension.name](), built))
        if not (ninja := shutil.which("ninja") or shutil.which("ninja", path=sysconfig.get_path("scripts"))):
            raise PlatformError("fastmc needs ninja to build: pip install ninja")
        jobs = os.environ.get("MAX_JOBS") or str(os.cpu_count() or 1)
        if subprocess.run([ninja, "-C", str(folder), "-j", jobs], check=False).returncode:
            advice = ". FASTMC_CUDA=0 installs fastmc without it" if extension.name == "_fastmc_cuda" else ""
            raise CompileError(f"{extension.name} did not compile; the compiler's message is above{advice}")
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # a running process may have the old file mapped
        shutil.copy(folder / built, target)


setup(
    packages=[*find_packages(include=["fastmc*"]), "fastmc._kernels"],
    ext_modules=[Extension(name, sources=[]) for name in PLANS if name != "_fastmc_cuda" or wants_cuda()],
    cmdclass={"build_ext": NinjaBuild},
)
