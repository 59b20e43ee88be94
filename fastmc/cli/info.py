"""`fastmc info` prints the versions and the state of each backend, for example for a bug report."""

import argparse
import os
import platform

import torch

from fastmc import __version__, backends
from fastmc.runtime.first_use.store import Store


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
    _print_trials()
    print("\nWith FASTMC_EXPLAIN=1, each new kind of call says where it runs, and why.")
    return 0


def _print_trials() -> None:
    """List the stored outcomes. Cards of one model share theirs."""
    stores = {}
    for device in (torch.device("cuda", index) for index in range(torch.cuda.device_count())):
        for name, backend in backends.ON_GPU.items():
            if not backend.declines(device):
                store = Store(name, device)
                stores[f"trials of {name} on {torch.cuda.get_device_name(device)}, in {store.folder}"] = store
    for heading, store in stores.items():
        lines = [f"{outcome.result:9} {subject}: {outcome.detail}" for subject, outcome in store.entries()]
        print(f"\n{heading}", *lines or ["none yet: a kernel has its trial before its first use"], sep="\n")
