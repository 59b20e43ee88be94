"""Builds the library that stands in for the CUDA runtime and driver. Ninja keeps it up to date under build/."""

import functools
import importlib.util
import shlex
from pathlib import Path

import torch

from tests.emulator import build as emulator

SOURCE = Path(__file__).resolve().parent / "source"
FOLDER = emulator.ROOT / "build" / "card"
FLAGS = ["-std=c++20", "-O2", "-march=native", "-ffp-contract=off", "-fPIC"]


def obstacle():
    """Return the reason why no card can be simulated here, or None."""
    if not (torch.version.cuda or "").startswith("13.") or not importlib.util.find_spec("triton"):
        return "the simulated card needs Triton and torch's build for CUDA 13"
    return "this machine has a real GPU" if torch.cuda.is_available() else emulator.obstacle()


@functools.cache
def build():
    compiler, sources = shlex.join([emulator.COMPILER, *FLAGS, *emulator.cuda_includes()]), sorted(SOURCE.glob("*.cpp"))
    lines = [
        f"rule compile\n  command = {compiler} -MD -MF $out.d -c $in -o $out\n  depfile = $out.d\n  deps = gcc",
        f"rule link\n  command = {emulator.COMPILER} -shared -Wl,-soname,$out $in -o $out.new && mv $out.new $out",
        *(f"build {path.stem}.o: compile {str(path).replace(' ', '$ ')}" for path in sources),
        f"build libcuda.so.1: link {' '.join(f'{path.stem}.o' for path in sources)}",
    ]
    emulator.run_ninja(FOLDER, "\n".join([*lines, ""]))
    return FOLDER / "libcuda.so.1"
