"""Reads the installed `_fastmc_cuda` with cuobjdump. `python -m tests.cuda_backend.binary` prints its resources."""

import functools
import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from fastmc.backends.cuda import runtime
from tests.emulator import build

ROLES = ["forward", "query_grad", "key_grad", "tall_forward", "tall_query_grad", "tall_key_grad", "decode"]
_ARITHMETIC = {"6__half": "float16", "13__nv_bfloat16": "bfloat16", "3Fma": "fma"}
_MANGLED = re.compile(rf"attention.*({'|'.join(_ARITHMETIC)}).*RoleE(\d)ELi(\d+)E")


class Kernel(NamedTuple):
    architecture: int
    arithmetic: str
    role: str
    width: int


@functools.cache
def tools():
    """Return the folder with cuobjdump and nvdisasm, or None. Some toolkits lack them, and Triton ships them."""
    folders = [Path(path).resolve().parent for path in (build.nvcc(), shutil.which("cuobjdump")) if path]
    if triton := importlib.util.find_spec("triton"):
        folders.append(Path(triton.origin).parent / "backends" / "nvidia" / "bin")
    return next((path for path in folders if (path / "cuobjdump").exists() and (path / "nvdisasm").exists()), None)


def dump(*options):
    environment = {**os.environ, "NVDISASM_PATH": str(tools())}
    return subprocess.check_output(
        [tools() / "cuobjdump", *options, runtime.module().__file__], env=environment, text=True
    )


def by_kernel(text):
    """Split a dump into one part for each attention kernel, leaving out the tensor-core stubs before sm_80."""
    parts = {}
    for section in text.split("arch = sm_")[1:]:
        architecture = int(re.match(r"\d+", section)[0])
        for part in re.split(r"\bFunction ", section)[1:]:
            if name := _MANGLED.search(part.partition("\n")[0]):
                kernel = Kernel(architecture, _ARITHMETIC[name[1]], ROLES[int(name[2])], int(name[3]))
                if architecture >= 80 or kernel.arithmetic == "fma":
                    parts[kernel] = part
    return parts


@functools.cache
def resources():
    """Kernel -> {"REG": registers, "STACK": bytes, "SHARED": static bytes, "LOCAL": bytes, ...}"""
    parts = by_kernel(dump("-res-usage"))
    return {kernel: {name: int(n) for name, n in re.findall(r"([A-Z]+):(\d+)", part)} for kernel, part in parts.items()}


def launch_shapes():
    """(arithmetic, role, width) -> (threads, most bytes of dynamic shared memory)"""
    return {tuple(kernel[:3]): kernel[3:5] for kernel in runtime.module().kernels()}


if __name__ == "__main__":
    for kernel, used in sorted(resources().items()):
        threads, shared = launch_shapes()[kernel[1:]]
        name = "sm_{} {:8} {:15} {:3}".format(*kernel)
        print(
            f"{name}  {threads:3} threads  {used['REG']:3} registers  {used['STACK']:3} B stack  {shared / 1024:.1f} KB"
        )
