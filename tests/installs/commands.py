"""Runs commands as a user would, without the settings that point at this checkout."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
ONE_ARCHITECTURE = {"TORCH_CUDA_ARCH_LIST": "8.0"}


def run(*command, cwd, succeeds=True, **variables):
    """Return the command's output, after checking its exit status. `variables` are added to its environment."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("FASTMC_", "PYTHONPATH"))}
    done = subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env=inherited | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert (done.returncode == 0) == succeeds, done.stdout
    return done.stdout
