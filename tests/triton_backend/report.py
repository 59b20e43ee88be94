"""Prints the counted tables of `docs/triton.md`: `python -m tests.triton_backend.report`."""

import json
import subprocess
import sys

from tests.triton_backend.calls import COATTENTION, MAX, Call
from tests.triton_backend.fake_driver import fake_gpu

CALLS = [("trilinear_similarity", 200, ()), ("bi_attention", 200, MAX), ("bi_attention", 128, COATTENTION)]
CALLS += [("gated_gru", size, ()) for size in (36, 80, 512)] + [("recurrent", 100, ()), ("episodic_memory", 80, ())]


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|")


def launches(call):
    with fake_gpu(90) as forward:
        call.forward()
    with fake_gpu(90) as both:
        call.train()
    found = [("forward" if index < len(forward) else "backward", launch) for index, launch in enumerate(both)]
    # Forward's copies of the weights are left out, since their number depends on the dtype.
    return [(direction, x) for direction, x in found if (direction, x.name) != ("forward", "sum_parts")]


def print_kernels():
    print_row("Op, width", "Direction", "Kernel", "bfloat16", "float32")
    print_row(*["---"] * 5)
    for op, width, options in CALLS:
        title = " ".join([f"`{op}`", *(value for _, value in options)]) + f", {width}"
        runs = [launches(Call(op, width, precision, options)) for precision in ("bfloat16", "float32")]
        for (direction, half), (_, single) in zip(*runs, strict=True):
            costs = [f"{x.resources.registers}, {x.resources.shared / 1024:.0f} KB" for x in (half, single)]
            print_row(title, direction, f"`{half.name}`", *costs)
            title = ""


def print_traffic():
    print_row("Mode", "Saves for backward", "Bytes moved", "Unavoidable", "Ratio")
    print_row(*["---"] * 5)
    counts = subprocess.check_output([sys.executable, "-m", "tests.triton_backend.traffic"])
    for mode, training, moved, unavoidable in json.loads(counts):
        print_row(mode, "yes" if training else "no", f"{moved:,}", f"{unavoidable:,}", f"{moved / unavoidable:.2f}")


if __name__ == "__main__":
    print_kernels()
    print()
    print_traffic()
