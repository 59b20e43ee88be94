"""Rewrites the tables of docs/performance.md and the README, and the chart, from results/cpu.json.

`python -m bench` does this after measuring, and `python -m bench.report` does it alone.
"""

import re
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from matplotlib.figure import Figure

from bench import summary
from bench.summary import Row
from fastmc.benchmarks.measure import OURS
from fastmc.benchmarks.workloads import WORKLOADS
from fastmc.weights import FORMATS

ROOT = Path(__file__).resolve().parent.parent
PAGES = (ROOT / "docs" / "performance.md", ROOT / "README.md")
PEER_NAMES = {"compile": "`torch.compile`", "sdpa": "SDPA", "eager": "torch"}
# The README's rows: a stored row's name, and the words for it there.
HEADLINES = {
    "A recurrent policy: sb3-contrib's `RecurrentPPO`": "`patch`: training sb3-contrib's recurrent policy",
    "Speech enhancement: Asteroid's DPRNN": "`patch`: training Asteroid's speech enhancer, DPRNN",
    "Forecasting: GluonTS's DeepAR": "`patch`: training GluonTS's forecaster, DeepAR",
    "Tagging: bi-lstm-crf": "`patch`: training a BiLSTM-CRF tagger",
    "DIEN from torch-rechub": "`patch`: training torch-rechub's recommender, DIEN",
    "LSTM 512, 32 streams of 50 steps": "`patch`: a wide LSTM on 32 streams, inference",
    "GRU 256 in three layers, one stream of 160 steps: int8": "`freeze`, int8: one stream through three GRU layers",
    "LSTM 128, one step of one stream: float32": "`freeze`, float32: one step of an LSTM",
    "`nn.TransformerEncoder`, 32 padded texts: int8": "`freeze`, int8: a Transformer encoder on padded texts",
    "Layer-norm LSTM 128, 32 x 100 steps, training": "`scan`: training a layer-norm LSTM",
    "bidaf, training": "BiDAF's bi-attention, training",
    "memory, training": "A DMN's episodic memory, training",
    "response, training": "ReCoSa's causal attention on padded texts, training",
}


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def milliseconds(value: float) -> str:
    return f"{value:.3g}" if value < 1000 else f"{value:,.0f}"


def ratio(value: float) -> str:
    digits = 2 if value < 1.2 else 1 if value < 20 else 0  # Near 1, a second digit tells a loss from a gain.
    return f"{value:.{digits}f}"


def ratios(span: list[float]) -> str:
    """The range over the runs, in bold if the median run is a loss."""
    lowest, median, highest = span
    text = "-".join(dict.fromkeys(map(ratio, (lowest, highest)))) + "x"
    return f"**{text}**" if median < 1 else text


def peer(row: Row) -> str:
    return PEER_NAMES.get(row["peer"], row["peer"])


def gain(row: Row) -> str:
    return f"{ratios(row['speed_up'])} {peer(row)}"


def timing(row: Row) -> list[str]:
    return [milliseconds(row["ms"][OURS]), gain(row)]


def over_torch(row: Row) -> str:
    return ratios(row.get("over_torch", row["speed_up"]))


def op_cells(row: Row) -> list[str]:
    name, label = row["name"].split(", ")
    # Linux counts resident pages only approximately, so a tiny peak can come out below zero.
    peaks = {contender: max(0.0, peak) for contender, peak in row["peak_mb"].items()}
    leanest = min(peak for contender, peak in peaks.items() if contender != OURS)
    workload = f"{WORKLOADS[name].summary}, {label}" if label == WORKLOADS[name].passes[0] else f"... {label}"
    floor = f"{row['floor_ms'][1] / row['ms'][OURS]:.0%}"
    return [workload, *timing(row), floor, f"{peaks[OURS]:.1f}/{leanest:.1f}"]


def size_cells(rows: list[Row]) -> list[list[str]]:
    """For each op, the size at which it gains least."""
    least = {}
    for row in sorted(rows, key=lambda row: -row["speed_up"][1]):
        family, size = row["name"].split(": ")
        least[family] = [family, size, gain(row)]
    return list(least.values())


def growth_text(rows: list[Row]) -> str:
    time = max(row["ms"][OURS] / row["ms"]["usual lengths"] / row["arithmetic_growth"][1] for row in rows)
    memory = max(row["peak_growth"] / row["tensor_growth"] for row in rows)
    return (
        f"At ten times the lengths, a training call's time grows by at most {time:.2f} times as much as its "
        f"arithmetic,\nand its peak memory by at most {memory:.2f} times as much as its inputs and outputs."
    )


def machine_text(source: dict[str, Any]) -> str:
    machine, runs = source["machine"], source["runs"]
    versions = f"fastmc {machine['fastmc']}, torch {machine['torch']}, Python {machine['python']}"
    spread = f"Each range is over {runs} runs" if runs > 1 else "The figures are from one run"
    return f"{machine['hardware']}; {versions}.\n{spread}, and a loss is in bold."


def frozen_cells(rows: list[Row]) -> list[list[str]]:
    cases = defaultdict(list)
    for row in rows:
        cases[row["name"].rpartition(": ")[0]].append(gain(row))
    return [[name, *cells] for name, cells in cases.items()]


def scan_cells(row: Row) -> list[str]:
    built_in = row["ms"].get("built-in")
    return [row["name"], *timing(row), f"{row['ms'][OURS] / built_in:.2f}" if built_in else ""]


def drawn_cells(rows: list[Row]) -> list[list[str]]:
    """For each precision, the geometric mean of the gains and the least."""
    precisions = defaultdict(list)
    for row in sorted(rows, key=lambda row: row["speed_up"][1]):
        precisions[row["name"].partition(": ")[0]].append(row)
    return [
        [
            name,
            f"{ratio(geometric_mean(row['speed_up'][1] for row in cases))}x",
            f"{ratios(cases[0]['speed_up'])} at {cases[0]['name'].partition(': ')[2]}",
        ]
        for name, cases in sorted(precisions.items())
    ]


def blocks(stored: dict[str, Any]) -> dict[str, str]:
    """The generated parts of the pages, by the names of their markers."""
    groups, by_name = defaultdict(list), {row["name"]: row for row in stored["rows"]}
    for row in stored["rows"]:
        groups[row["group"]].append(row)
    columns = ["ms", "Over the fastest peer"]
    found = {
        "machine": machine_text(stored),
        "headlines": table(
            ["Workload", *columns[1:]], [[words, *timing(by_name[name])[1:]] for name, words in HEADLINES.items()]
        ),
        "models": table(["Model", *columns], [[row["name"], *timing(row)] for row in groups["models"]]),
        "serving": table(
            ["Case", *columns, "Over stock torch"],
            [[row["name"], *timing(row), over_torch(row)] for row in groups["serving"]],
        ),
        "ops": table(
            ["Workload", *columns, "Floor/time", "Peak MB, ours/leanest peer"],
            [op_cells(row) for row in groups["ops"]],
        )
        + f"\n\nThe largest error in any row is {max(row['error'][2] for row in groups['ops']):.0e}.",
        "sizes": table(["Op", "Size with the least gain", columns[1]], size_cells(groups["sizes"])),
        "growth": growth_text(groups["growth"]),
        "frozen": table(["Case", *FORMATS], frozen_cells(groups["frozen"])),
        "scan": table(["Cell", *columns, "Time / our built-in layer's"], list(map(scan_cells, groups["scan"]))),
        "drawn": table(["Precision", "Geometric mean", "Least gain"], drawn_cells(groups["drawn"])),
        "outside": table(["Model", *columns], [[row["name"], *timing(row)] for row in groups["outside"]]),
    }
    for group, source in stored.get("groups", {}).items():
        found[group] += f"\n\n{machine_text(source)}"
    if rows := groups["pretrained"]:
        cells = [[row["name"], f"{row['padding'][1]:.0%}", *timing(row), over_torch(row)] for row in rows]
        error = max(row["error"][2] for row in rows)
        found["pretrained"] = table(["Questions", "Padding", *columns, "Over stock torch"], cells)
        found["pretrained"] += f"\n\nThe embeddings differ from stock torch's by at most {error:.0e}."
    return found


def chart(stored: dict[str, Any]) -> Figure:
    """Each op's median speed-up, with a whisker for the range."""
    ops = {tuple(row["name"].split(", ")): row["speed_up"] for row in stored["rows"] if row["group"] == "ops"}
    names = list(dict.fromkeys(name for name, _ in ops))
    figure = Figure(figsize=(9, 6.5), layout="constrained")
    axes = figure.subplots()
    for label, shift, colour in (("forward", -0.2, "#2a6fb0"), ("training", 0.2, "#e08a2c")):
        spans = {names.index(name) + shift: span for (name, of_pass), span in ops.items() if of_pass == label}
        widths = [median - 1 for _, median, _ in spans.values()]
        whiskers = [*zip(*((median - low, high - median) for low, median, high in spans.values()), strict=True)]
        bars = axes.barh([*spans], widths, 0.38, left=1, xerr=whiskers, color=colour, label=label)
        axes.bar_label(bars, [f"{width + 1:.1f}x" for width in widths], padding=3, fontsize=8)
    ticks = [1, 2, 5, 10, 20, 50]
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_xlim(min(1, *(span[0] / 1.2 for span in ops.values())), max(span[2] for span in ops.values()) * 1.4)
    axes.set_yticks(range(len(names)), [WORKLOADS[name].summary for name in names], fontsize=8)
    axes.invert_yaxis()
    axes.minorticks_off()
    axes.set_xlabel("Speed-up over the fastest PyTorch form (log scale)")
    axes.set_title(stored["machine"]["hardware"], fontsize=9, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    return figure


def rewritten(text: str, generated: dict[str, str]) -> str:
    """`text` with new content between each pair of markers, `<!-- name -->` and `<!-- /name -->`."""

    def replacement(match: re.Match[str]) -> str:
        name = match[1]
        return f"<!-- {name} -->\n\n{generated.get(name, 'Not measured.')}\n\n<!-- /{name} -->"

    return re.sub(r"(?s)<!-- (\w+) -->.*?<!-- /\1 -->", replacement, text)


def main() -> None:
    stored = summary.load()
    for page in PAGES:
        page.write_text(rewritten(page.read_text(encoding="utf-8"), blocks(stored)), encoding="utf-8")
    chart(stored).savefig(ROOT / "docs" / "images" / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
