"""`fastmc bench` times each workload in `fastmc.benchmarks` against its peers, the stock PyTorch ways to compute it."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import torch

from fastmc import __version__, backends
from fastmc.benchmarks import measure
from fastmc.benchmarks.workloads import WORKLOADS, Setting, names_for
from fastmc.runtime import noise
from fastmc.runtime.timing import median_seconds

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in backends.FUSED_DTYPES}
_HEADER = ("workload", "pass", "fastmc ms", "PyTorch ms", "speed-up", "error", "fastest PyTorch form")
_LINE = "{:17} {:9} {:>9} {:>11} {:>9} {:>8}  {}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "workloads",
        nargs="*",
        metavar="WORKLOAD",
        help=f"any of {', '.join(WORKLOADS)} (default: all that suit the device)",
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], help="where to run (default: cuda if there is a GPU)")
    parser.add_argument("--dtype", choices=_DTYPES, help="the dtype (default: float32 on a CPU, bfloat16 on a GPU)")
    parser.add_argument("--compile", action="store_true", help="also time torch.compile, which takes minutes")
    parser.add_argument("--seed", type=int, default=0, help="the seed for the random lengths and values")
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="append a Markdown table with every PyTorch form's time"
    )


def _rows(name: str, setting: Setting, limits: measure.Limits, args: argparse.Namespace) -> Iterator[list[str]]:
    """Yield a row for each pass: the printed columns, then two more that only `--output` gets."""
    torch.manual_seed(args.seed)
    if args.compile:
        torch.compiler.reset()
    work = WORKLOADS[name].build(setting)
    for label in WORKLOADS[name].passes:
        training = label == "training"
        with torch.set_grad_enabled(training):
            error, floor = measure.error(work, training), limits.floor(work, training)
            calls = measure.contenders(work, training, compile=args.compile, extras=setting.device != "cpu")
            with noise.watched() as conditions:
                times = median_seconds(calls, [setting.device])
        ours = times.pop(measure.OURS)
        best = min((peer for peer in times if peer not in work.extras), key=times.__getitem__)
        figures = f"{ours * 1e3:.3f}", f"{times[best] * 1e3:.3f}", f"{times[best] / ours:.1f}x", f"{error:.0e}"
        others = ", ".join(f"{peer} {time * 1e3:.3f}" for peer, time in times.items())
        warning = f"; unreliable, since {doubt}" if (doubt := conditions.doubt()) else ""
        yield [name, label, *figures, best + warning, f"{floor / ours:.0%}", others]


def run(args: argparse.Namespace) -> int:
    device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device is cuda, but torch sees no GPU; `fastmc info` has the details")
    if unknown := [name for name in args.workloads if name not in WORKLOADS]:
        raise ValueError(f"there is no workload {unknown[0]!r}; choose from {', '.join(WORKLOADS)}")
    dtype = args.dtype or ("float32" if device == "cpu" else "bfloat16")
    setting = Setting(device, _DTYPES[dtype])

    def save(line: str) -> None:
        if args.output:
            with args.output.open("a", encoding="utf-8") as file:  # An interrupted run keeps its rows.
                print(line, file=file)

    title = f"fastmc {__version__}, torch {torch.__version__}, {dtype}, on {measure.hardware(device)}"
    save(f"\n{title}\n")
    measure.spare_the_peers()
    limits = measure.Limits.measure(device, setting.dtype)
    rates = f"Matrix product {limits.flops / 1e9:.0f} GFLOP/s, copy {limits.bandwidth / 1e9:.0f} GB/s"
    print(f"{title}\n{rates}\n\n{_LINE.format(*_HEADER)}")
    save(f"{rates}\n\n| {' | '.join(_HEADER)} | share of the floor | all forms, ms |\n{'| --- ' * (len(_HEADER) + 2)}|")
    for name in args.workloads or names_for(device):
        for row in _rows(name, setting, limits, args):
            print(_LINE.format(*row), flush=True)
            save(f"| {' | '.join(row)} |")
    print("\nTraining is forward and backward. The error is the largest difference from PyTorch, over max(1, |value|).")
    if not args.compile:
        print("Add --compile to compare with torch.compile too.")
    return 0
