"""Prints what one step of each time loop costs a program: python -m tests.card -m tests.card.per_step [NAME ...]

With names, it prints only the rows that contain one of them.

Each figure is the difference between a longer and a shorter sequence. Instructions are PTX's, for one warp, without
moves. `banks` is the cycles for which shared memory and the L1 cache are busy. `waits` is the trips to the L2 cache
that a step would wait for if they were very slow. `cycles` is an estimate, from source/cost.h, and `fixed` is that of
the launch without its steps.
"""

import ctypes
import re
import sys
from functools import partial

import torch

from tests.card import device
from tests.card.cases import gated, memory, recurrent, results, traced

SHORT, LONG, SLOW_MISS = 2, 4, 100_000
LOOPS = {  # the case, the form of its mask, and how often a program runs the loop
    "gated GRU 80": (partial(gated, 80), "lengths", 1),
    "LSTM 100": (partial(recurrent, "LSTM", 200, 100), "flags", 1),
    "GRU 128, reset": (partial(recurrent, "GRU", 100, 128, reset=True), "lengths", 1),
    "gated GRU 200": (partial(gated, 200, mode="augru", return_states=True), "lengths", 1),
    "gated GRU 512": (partial(gated, 512, mode="augru", return_states=True), "lengths", 1),
    "scan, LSTM 128": (partial(traced, "normed", 128), "flags", 1),
    "memory, DMN 80": (partial(memory, "dmn", 80), "flags", 2),
}


def profile(case, form, steps, precision):
    def unpadded():
        function, inputs, options = case(batch=1, steps=steps)
        mask = torch.tensor([steps]) if form == "lengths" else torch.ones(1, steps, dtype=torch.bool)
        return function, inputs, options | {"mask": mask}

    with device.watching(profiling=True) as log:
        results(unpadded, 0, precision, True, "triton")
    log.triton = [x for x in log.triton if x.kernel.startswith(("scan_", "memory_", "traced_"))]
    return log


def three_passes(precision):
    """The cycles of the episodic memory's launches, forward and backward, for three passes over 14 facts."""
    return [x.cycles for x in profile(partial(memory, "dmn", 80, passes=3), "flags", 14, precision).triton]


def report(names):
    miss_latency = device.variable("miss_latency", ctypes.c_double)
    counted, usual_miss = device.Launch._fields[5:-1], miss_latency.value
    print(f"{'':41} warps", *(f"{name:>10}" for name in [*counted, "banks", "waits", "cycles", "fixed"]))
    for name, (case, form, runs) in LOOPS.items():
        if not any(x in name for x in names):
            continue
        for precision in ("float32", "bfloat16"):
            logs, steps = [], (LONG - SHORT) * runs
            for latency in (SLOW_MISS, usual_miss):
                miss_latency.value = latency
                logs += [profile(case, form, length, precision) for length in (SHORT, LONG)]
            for slow_short, slow_long, short, long in zip(*(log.triton for log in logs), strict=True):
                row = [(getattr(long, x) - getattr(short, x)) / steps / long.warps for x in counted]
                row.append((long.bank_cycles - short.bank_cycles) / steps)
                row.append((slow_long.cycles - slow_short.cycles) / steps / SLOW_MISS)
                row.append(cycles := (long.cycles - short.cycles) / steps)
                row.append(short.cycles - cycles * SHORT * runs)
                print(f"{name:16} {precision:8} {long.kernel:15} {long.warps:5}", *(f"{x:10.1f}" for x in row))
            for function, cycles in dict(logs[-1].calls).items():
                short_name = re.search(r"\$_+([a-z][a-z_]*?)__[TP]", function)[1]
                print(f"{'':16} {short_name}: {cycles} cycles in a pass over {LONG} facts")
            if name.startswith("memory"):
                print(f"{'':16} three passes over 14 facts, forward and backward: {three_passes(precision)} cycles")


if __name__ == "__main__":
    report(sys.argv[1:] or [""])
