"""Builds csrc/cuda against the emulator with g++. Ninja keeps the result up to date under build/."""

import fcntl
import functools
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
COMPILER = "g++"  # the fibers use its builtins

FLAGS = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra", "-Werror", "-Wno-unknown-pragmas"]
FLAGS += ["-fno-strict-aliasing", "-ffp-contract=off", "-fcf-protection=none", '-DFASTMC_ARCHITECTURES="emulator"']
# A GPU faults on a misaligned access, where a CPU would carry on.
SANITIZERS = ["-fsanitize=address,alignment,shift,signed-integer-overflow", "-fno-sanitize-recover=all"]
# The sanitizer cannot follow the fibers' stacks.
SANITIZER_FLAGS = [*SANITIZERS, "--param=asan-stack=0", "-g1"]


@functools.cache
def nvcc():
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    return shutil.which("nvcc") or shutil.which("nvcc", path=Path(toolkit) / "bin")


def obstacle():
    """Return the reason why the emulator cannot be built here, or None."""
    if not nvcc():
        return "the emulator needs the CUDA toolkit's headers, and nvcc was not found"
    return None if shutil.which(COMPILER) else f"the emulator needs {COMPILER}"


@functools.cache
def cuda_includes():
    """Return the include flags for the toolkit. They come from nvcc itself, as the one on PATH may be a wrapper."""
    steps = subprocess.run([nvcc(), "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True, text=True).stderr
    folders = re.findall(r'"(?:-I|-isystem" ")([^"]+)"', "".join(re.findall(r"INCLUDES=.*", steps)))
    return [flag for folder in folders for flag in ("-isystem", folder)]


def ninja_file(sanitized):
    import pybind11

    includes = [f"-I{HERE}", f"-I{ROOT / 'csrc'}", *cuda_includes()]
    includes += ["-isystem", sysconfig.get_paths()["include"], "-isystem", pybind11.get_include()]
    kernels = sorted(path for path in (ROOT / "csrc" / "cuda").iterdir() if path.suffix in (".cu", ".cpp"))
    machine = [HERE / name for name in ("scheduler.cpp", "instructions.cpp", "runtime_api.cpp", "planted_faults.cu")]
    compiler = shlex.join([COMPILER, *FLAGS, *includes, *(SANITIZER_FLAGS if sanitized else [])])
    linker = shlex.join([COMPILER, "-shared", *(SANITIZERS if sanitized else [])])
    lines = [
        f"rule compile\n  command = {compiler} $level -MD -MF $out.d -x c++ -c $in -o $out",
        "  depfile = $out.d\n  deps = gcc",
        # The link writes a new file, because another process may have the old one mapped.
        f"rule link\n  command = {linker} $in -o $out.new && mv $out.new $out",
    ]
    for path in kernels + machine:
        level = "-O3" if path in machine else "-O0" if sanitized or path.suffix == ".cpp" else "-O1"
        lines.append(f"build {path.stem}.o: compile {str(path).replace(' ', '$ ')}\n  level = {level}")
    return "\n".join([*lines, f"build module.so: link {' '.join(f'{path.stem}.o' for path in kernels + machine)}", ""])


@functools.cache
def build(sanitized=False):
    """Build the emulated `_fastmc_cuda` and return its path. Several processes may call this at once."""
    if reason := obstacle():
        raise RuntimeError(reason)
    folder = ROOT / "build" / "emulator" / f"{sysconfig.get_config_var('SOABI')}{'-sanitized' * sanitized}"
    run_ninja(folder, ninja_file(sanitized))
    return folder / "module.so"


def run_ninja(folder, rules):
    folder.mkdir(parents=True, exist_ok=True)
    ninja = shutil.which("ninja", path=sysconfig.get_path("scripts")) or "ninja"
    jobs = os.environ.get("MAX_JOBS") or str(os.cpu_count() or 1)
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (folder / "build.ninja").write_text(rules)
        result = subprocess.run([ninja, "-C", folder, "-j", jobs], capture_output=True, text=True, env=environment)
    if result.returncode:
        raise RuntimeError(f"{folder} did not build:\n{result.stdout}{result.stderr}")


def sanitizer_environment():
    """Return the environment variables that a Python process needs to load the sanitized build."""
    libraries = [
        subprocess.check_output([COMPILER, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0", "FASTMC_TEST_SANITIZED": "1"}
