"""Runs a Python program on the simulated card: python -m tests.card [--arch 90] (-m MODULE | FILE) [ARGUMENT ...]"""

import os
import runpy
import sys

from tests.card import build


def restart_with_the_library():
    """The library must be loaded before torch is, so the process starts again."""
    if reason := build.obstacle():
        sys.exit(reason)
    settings = {
        "LD_PRELOAD": build.build(),
        "TRITON_LIBCUDA_PATH": build.FOLDER,
        "TRITON_CACHE_DIR": build.FOLDER / "triton",  # These kernels hold PTX where a real one has machine code.
        "XDG_CACHE_HOME": build.FOLDER / "cache",
        "PYTORCH_NO_CUDA_MEMORY_CACHING": 1,
    }
    environment = os.environ | {name: str(value) for name, value in settings.items()}
    os.execve(sys.executable, [sys.executable, "-m", "tests.card", *sys.argv[1:]], environment)


def main():
    architecture, words = (int(sys.argv[2]), sys.argv[3:]) if sys.argv[1:2] == ["--arch"] else (80, sys.argv[1:])
    if not words:
        sys.exit(__doc__)
    # Removing the variable also keeps the library out of the compilers that the program starts.
    if not os.environ.pop("LD_PRELOAD", "").startswith(str(build.FOLDER)):
        restart_with_the_library()
    from tests.card import device

    device.install(architecture)
    sys.argv = words[words[0] == "-m" :]
    if words[0] == "-m":
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(words[0], run_name="__main__")


if __name__ == "__main__":
    main()
