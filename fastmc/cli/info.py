"""`fastmc info` prints the versions and the state of each backend, for example for a bug report."""

import argparse
import os
import platform

import torch

from fastmc import __version__, backends


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command has no arguments."""


def run(args: argparse.Namespace) -> int:
    lines = {
        "fastmc": __version__,
        "torch": torch.__version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        **{name: os.environ[name] for name in ("FASTMC_BACKEND", "FASTMC_CPU_ISA") if name in os.environ},
    }
    for name, value in lines.items():
        print(f"{name:9} {value}")
    print(f"\nbackends\n{'reference':9} the formulas in plain PyTorch, on any device")
    print(f"{'torch':9} stock torch's own kernels, on any device")
    for name, backend in backends.KERNELS.items():
        print(f"{name:9} {backend.describe()}")
    print("\nWith FASTMC_EXPLAIN=1, each new kind of call says where it runs, and why.")
    return 0
