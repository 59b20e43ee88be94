"""Writes each op's peak extra memory on a CPU as JSON: `python -m bench.memory OUTPUT`.

The peak is the growth of the resident set, so it counts the kernels' scratch as well as tensors. Measuring it needs
a process that returns freed memory to the system, whereas timing needs one that does not.
"""

import ctypes
import json
import re
import sys
from pathlib import Path

import torch

from fastmc.backends import cpu
from fastmc.benchmarks import measure
from fastmc.benchmarks.workloads import WORKLOADS, Setting, Workload, names_for
from fastmc.runtime.timing import Timed

STRETCH = 10  # The growth of time and memory is measured at this many times the usual lengths.
STRETCHED = ("similarity", "bidaf", "coattention", "episode", "memory", "response", "long-causal", "bilstm")
M_MMAP_THRESHOLD = -3  # from glibc's malloc.h


def _status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0])


def peak_megabytes(call: Timed, training: bool) -> float:
    with torch.set_grad_enabled(training):
        cpu.module().release_scratch()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = _status_bytes("VmRSS")
        result = call()
        peak = _status_bytes("VmHWM") - before
        del result
        return round(peak / 1e6, 2)


def build(name: str, stretch: int = 1) -> Workload:
    torch.manual_seed(0)
    return WORKLOADS[name].build(Setting(stretch=stretch))


def peaks(work: Workload, training: bool) -> dict[str, float]:
    with torch.set_grad_enabled(training):
        calls = measure.contenders(work, training, compile=False)
        for call in calls.values():
            call()  # pages in the code
    return {name: peak_megabytes(call, training) for name, call in calls.items()}


def growth(name: str) -> dict[str, float]:
    """How much a training call's tensors and its peak memory grow with the lengths."""
    works = build(name), build(name, STRETCH)
    tensors = [sum(x.nbytes for x in work.leaves) + work.ours().nbytes for work in works]
    peak = [peak_megabytes(measure.contenders(work, True, compile=False)[measure.OURS], True) for work in works]
    return {"tensor_growth": round(tensors[1] / tensors[0], 1), "peak_growth": round(peak[1] / peak[0], 1)}


def main(output: str) -> None:
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 16)  # A freed tensor then leaves the resident set at once.
    ops = {
        f"{name}, {label}": {"peak_mb": peaks(build(name), label == "training")}
        for name in names_for("cpu")
        for label in WORKLOADS[name].passes
    }
    Path(output).write_text(json.dumps({"ops": ops, "growth": {name: growth(name) for name in STRETCHED}}))


if __name__ == "__main__":
    main(*sys.argv[1:])
