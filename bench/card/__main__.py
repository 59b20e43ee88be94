"""Runs the cases, and prints each ratio, each crossover, and every automatic choice that loses to stock torch."""

import argparse
import json
import sys
import time
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from bench.card import timing
from bench.card.cases import FORCED, cases
from bench.card.timing import AUTOMATIC
from fastmc.benchmarks.measure import hardware

Row = dict[str, Any]  # one case's results; its "eager" and "graph" modes map contenders to microseconds
SUITES = ("ops", "attention", "recurrent", "steps")
MIN_RATIO = 0.9  # an automatic choice below this fraction of stock torch's speed is reported as a loss


def automatic_time(row: Row, mode: str) -> float | None:
    """Return the time of the automatic choice or, if that was not timed, of the backend that it chose."""
    times = row.get(mode, {})
    found: float | None = times.get(AUTOMATIC, times.get("torch" if row["chosen"] == "torch" else "kernel"))
    return found


def ratio(row: Row, mode: str) -> tuple[float, str] | None:
    """Return the speed-up of the automatic choice over the fastest stock form, and that form's name."""
    stock = {name: time for name, time in row.get(mode, {}).items() if name not in (AUTOMATIC, *FORCED)}
    if not stock or (ours := automatic_time(row, mode)) is None:
        return None
    best = min(stock, key=stock.__getitem__)
    return stock[best] / ours, best


def crossover(rows: list[Row], mode: str) -> str:
    """Describe the size from which the "torch" backend stays ahead of our kernel."""
    ahead = [row[mode]["torch"] < row[mode]["kernel"] for row in rows]
    if not ahead[-1]:
        return "never"
    first = len(ahead) - ahead[::-1].index(False) if False in ahead else 0
    return f"from {rows[first]['size']}" if first else "always"


def series_of(row: Row) -> tuple[int, str, bool]:
    return SUITES.index(row["suite"]), row["series"], row["training"]


def report(rows: list[Row]) -> None:
    print("\nSpeed-up of the automatic choice over the fastest stock form, eager / in a CUDA graph. * went to torch.")
    losses = []
    for (_, series, training), group in groupby(sorted(rows, key=lambda x: (series_of(x), x["size"])), series_of):
        sizes, cells = list(group), []
        title = f"{series}, {'training' if training else 'forward'}"
        for row in sizes:
            ratios = {mode: found for mode in ("eager", "graph") if (found := ratio(row, mode))}
            where = f"{row['size']}: " if row["size"] else ""
            cells.append(
                where + "/".join(f"{value:.2f}" for value, _ in ratios.values()) + "*" * (row["chosen"] == "torch")
            )
            losses += [
                f"{title}, {where}{x:.2f}x of {peer}, {mode}" for mode, (x, peer) in ratios.items() if x < MIN_RATIO
            ]
        if "error" in sizes[0]:
            cells.append(f"{sizes[0]['eager']} us; error {sizes[0]['error']:.0e}")
        modes = [mode for mode in ("eager", "graph") if all("torch" in row.get(mode, {}) for row in sizes)]
        ahead = "; torch ahead " + ", ".join(f"{mode} {crossover(sizes, mode)}" for mode in modes) if modes else ""
        print(f"{title:48} {'  '.join(cells)}{ahead}")
    print(f"\n{len(losses)} automatic choices are under {MIN_RATIO}x", *losses, sep="\n")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.card", description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--jobs", type=int, default=8, help="processes that compile at once")
    parser.add_argument("--quick", action="store_true", help="a few small cases, for a rehearsal")
    parser.add_argument("--json", type=Path, help="save every time, in microseconds, as one JSON object to a line")
    args = parser.parse_args()
    chosen = [case for case in cases(args.device, args.quick) if case.suite in args.suites]
    chosen.sort(key=lambda case: case.suite)  # so that each process gets its share of each suite's compiling
    heading = {"hardware": hardware(args.device), "torch": torch.__version__}
    print(*heading.values(), f"{len(chosen)} cases", sep=", ")

    rows, start, lines = [], time.monotonic(), [json.dumps(heading)]
    try:
        for row in timing.run([chosen[job :: args.jobs] for job in range(args.jobs)], args.device, rounds=5):
            if row:
                if not rows:
                    print(f"warmed up in {time.monotonic() - start:.0f} s")
                rows.append(row)
    finally:  # also when the run is interrupted at its limit
        if args.json:
            args.json.write_text("\n".join([*lines, *map(json.dumps, rows), ""]))
        report(rows)
    return int(len(rows) < len(chosen))


if __name__ == "__main__":
    sys.exit(main())
