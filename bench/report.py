"""Rewrites the tables and the chart of docs/performance.md: `python -m bench.report TIMES.json MEMORY.json`."""

import json
import re
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from fastmc.benchmarks.measure import OURS
from fastmc.benchmarks.workloads import WORKLOADS

DOCS = Path(__file__).resolve().parent.parent / "docs"
Result = dict[str, Any]  # a benchmark's extra_info, and its median "seconds"


class Comparison(NamedTuple):
    name: str
    ours: Result
    peers: list[Result]  # fastest first
    extras: list[Result]

    @property
    def ratio(self) -> float:
        return float(self.peers[0]["seconds"] / self.ours["seconds"])

    def cells(self) -> list[str]:
        best = self.peers[0]
        return [milliseconds(self.ours), f"{milliseconds(best)} ({best['contender']})", f"**{self.ratio:.1f}x**"]

    def against_extras(self) -> str:
        return ", ".join(f"{x['seconds'] / self.ours['seconds']:.1f}x ({x['contender']})" for x in self.extras)


def milliseconds(result: Result) -> str:
    value = result["seconds"] * 1e3
    return f"{value:.3g}" if value < 1000 else f"{value:,.0f}"


def megabytes(count: int) -> str:
    return f"{count / 1e6:.1f}"


def groups(stored: dict[str, Any], kind: str) -> dict[str, list[Result]]:
    found = defaultdict(list)
    for entry in stored["benchmarks"]:
        prefix, _, name = entry["group"].partition(": ")
        if prefix == kind:
            found[name].append({**entry["extra_info"], "seconds": entry["stats"]["median"]})
    return found


def compare(name: str, results: list[Result]) -> Comparison:
    [ours] = [x for x in results if x["contender"] == OURS]
    others = sorted((x for x in results if x is not ours), key=lambda x: x["seconds"])
    return Comparison(name, ours, [x for x in others if not x["extra"]], [x for x in others if x["extra"]])


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def op_row(op: Comparison) -> list[str]:
    leanest = min(x["memory"] for x in op.peers if x["memory"] is not None)
    memory = f"{megabytes(op.ours['memory'])} / {megabytes(leanest)}"
    return [op.name, *op.cells(), f"{op.ours['floor'] / op.ours['seconds']:.0%}", memory, f"{op.ours['error']:.0e}"]


def growth_row(name: str, short: Result, long: Result) -> list[str]:
    return [name, *(f"{long[key] / short[key]:.1f}x" for key in ("work", "seconds", "tensors", "memory"))]


def sections(stored: dict[str, Any], ops: list[Comparison]) -> dict[str, str]:
    machine, first = stored["machine_info"], ops[0].ours
    models = [compare(*group) for group in groups(stored, "model").items()]
    timings = ["fastmc, ms", "fastest peer, ms", "speed-up"]
    measured = dict.fromkeys(op.name.partition(",")[0] for op in ops)
    return {
        "machine": f"{machine['hardware']}; {machine['dtype']}; fastmc {machine['fastmc']}, torch {machine['torch']}, "
        f"Python {machine['python_version']}.\nBest matrix product {first['flops'] / 1e9:.0f} GFLOP/s, "
        f"copy {first['bandwidth'] / 1e9:.0f} GB/s.",
        "ops": table(
            ["workload", *timings, "floor / time", "peak MB, ours / leanest peer", "error"], [*map(op_row, ops)]
        ),
        "workloads": table(["workload", "what it is"], [[name, WORKLOADS[name].summary] for name in measured]),
        "naive": table(["workload", "speed-up"], [[op.name, op.against_extras()] for op in ops if op.extras]),
        "models": table(["workload", *timings, "also"], [[x.name, *x.cells(), x.against_extras()] for x in models]),
        "growth": table(
            ["workload", "arithmetic", "time", "inputs and outputs", "peak memory"],
            [growth_row(name, *pair) for name, pair in groups(stored, "growth").items()],
        ),
    }


def chart(ops: list[Comparison], title: str) -> Figure:
    names = list(dict.fromkeys(op.name.partition(",")[0] for op in ops))
    figure = Figure(figsize=(8, 6.5), layout="constrained")
    axes = figure.subplots()
    for label, shift, colour in (("forward", -0.2, "#2a6fb0"), ("training", 0.2, "#e08a2c")):
        shown = [op for op in ops if op.name.endswith(label)]
        places = [names.index(op.name.partition(",")[0]) + shift for op in shown]
        bars = axes.barh(places, [op.ratio - 1 for op in shown], 0.38, left=1, color=colour, label=label)
        axes.bar_label(bars, [f"{op.ratio:.1f}x" for op in shown], padding=3, fontsize=8)
    ticks = [1, 2, 5, 10, 20, 50]
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_xlim(min(1, *(op.ratio / 1.2 for op in ops)), max(op.ratio for op in ops) * 1.35)
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.minorticks_off()
    axes.set_xlabel("speed-up over the fastest PyTorch form (log scale)")
    axes.set_title(title, fontsize=10, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    return figure


def rewrite(blocks: dict[str, str]) -> None:
    """Replace those marked blocks of the page."""
    page = DOCS / "performance.md"
    text = page.read_text(encoding="utf-8")
    for name, content in blocks.items():
        before, _, after = re.split(rf"(?s)<!-- {name} -->(.*?)<!-- /{name} -->", text)
        text = f"{before}<!-- {name} -->\n\n{content}\n\n<!-- /{name} -->{after}"
    page.write_text(text, encoding="utf-8")


def main(times: str, memory: str) -> None:
    stored, peaks = (json.loads(Path(path).read_text(encoding="utf-8")) for path in (times, memory))
    for entry in stored["benchmarks"]:
        entry["extra_info"]["memory"] = peaks.get(entry["extra_info"].get("memory_key"))
    ops = [compare(*group) for group in groups(stored, "op").items()]
    rewrite(sections(stored, ops))
    chart(ops, stored["machine_info"]["hardware"]).savefig(DOCS / "images" / "speed.png", dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
