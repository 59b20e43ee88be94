"""Prints each call's peak extra memory as JSON: `python -m bench.memory cpu float32`.

On a CPU this is the growth of the resident set, so it counts the kernels' scratch as well as tensors.
That needs a process which hands freed memory back, and timing needs one that does not.
"""

import ctypes
import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from fastmc.benchmarks import measure
from fastmc.benchmarks.workloads import WORKLOADS, Setting, names_for

STRETCH = 10
STRETCHED = ("similarity", "bidaf", "coattention", "episode", "memory", "response", "long-causal", "bilstm")


def memory_key(name: str, label: str, contender: str, stretch: int = 1) -> str:
    return f"{name} {label} {contender} x{stretch}"


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0])


def _peak(call: measure.Timed, device: str, training: bool) -> int:
    with torch.set_grad_enabled(training):
        if device != "cpu":
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            call()
            return torch.cuda.max_memory_allocated() - before
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = _status("VmRSS")
        result = call()
        peak = _status("VmHWM") - before
        del result
        return peak


def main(device: str, dtype: str) -> None:
    ctypes.CDLL(None).mallopt(-3, 1 << 16)  # M_MMAP_THRESHOLD: a freed tensor leaves the resident set at once
    peaks = {}
    for name, stretch in [*((name, 1) for name in names_for(device)), *((name, STRETCH) for name in STRETCHED)]:
        torch.manual_seed(0)
        work = WORKLOADS[name].build(Setting(device, getattr(torch, dtype), stretch))
        for label in WORKLOADS[name].passes if stretch == 1 else ["training"]:
            training = label == "training"
            with torch.set_grad_enabled(training):
                calls = measure.contenders(work, training, compile=False)
            for contender in calls if stretch == 1 else [measure.OURS]:
                if stretch == 1:
                    _peak(calls[contender], device, training)  # pages in the code
                with ThreadPoolExecutor(1) as fresh:  # a new thread has kept no scratch
                    peak = fresh.submit(_peak, calls[contender], device, training).result()
                peaks[memory_key(name, label, contender, stretch)] = peak
    print(json.dumps(peaks, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
