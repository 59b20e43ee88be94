"""Reduces several runs of `pytest bench` to one line for each comparison, stored in results/cpu.json."""

import json
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

from fastmc.benchmarks.measure import OURS

PATH = Path(__file__).resolve().parent / "results" / "cpu.json"
Row = dict[str, Any]


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")


def _span(values: list[float]) -> list[float]:
    """The lowest, the median and the highest."""
    return [_rounded(pick(values)) for pick in (min, median, max)]


def _row(runs: list[dict[str, Any]]) -> Row:
    """One comparison's summary. Each speed-up is taken within a run, against the fastest peer of that run."""
    times = [run["seconds"] for run in runs]
    typical = {name: median(seconds[name] for seconds in times) for name in times[0]}
    peers = [name for name in typical if name != OURS and name not in runs[0]["extras"]]
    row: Row = {"ms": {name: _rounded(1e3 * seconds) for name, seconds in typical.items()}}
    if peers:
        row["peer"] = min(peers, key=typical.__getitem__)
        row["speed_up"] = _span([min(seconds[name] for name in peers) / seconds[OURS] for seconds in times])
    if "torch" in peers and len(peers) > 1:
        row["over_torch"] = _span([seconds["torch"] / seconds[OURS] for seconds in times])
    return row | {fact: _span([run["facts"][fact] for run in runs]) for fact in runs[0]["facts"]}


def summarise(runs: list[dict[str, Any]], peaks: dict[str, dict[str, Row]]) -> dict[str, Any]:
    """`runs` are pytest-benchmark's results, and `peaks` is the output of bench.memory."""
    results = defaultdict(list)
    for run in runs:
        for entry in run["benchmarks"]:
            results[entry["group"], entry["extra_info"]["name"]].append(entry["extra_info"])
    rows = [
        {"group": group, "name": name, **_row(repeats), **peaks.get(group, {}).get(name, {})}
        for (group, name), repeats in results.items()
    ]
    return {"machine": runs[0]["machine_info"], "runs": len(runs), "rows": rows}


def merged(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """Replace the groups of rows that `new` has. Each such group keeps its own machine and count of runs."""
    groups = {row["group"]: {"machine": new["machine"], "runs": new["runs"]} for row in new["rows"]}
    rows = [row for row in old["rows"] if row["group"] not in groups] + new["rows"]
    return old | {"groups": old.get("groups", {}) | groups, "rows": rows}


def save(summary: dict[str, Any]) -> None:
    head = json.dumps({key: value for key, value in summary.items() if key != "rows"})
    rows = ",\n".join(json.dumps(row) for row in summary["rows"])
    PATH.write_text(f'{head[:-1]}, "rows": [\n{rows}\n]}}\n', encoding="utf-8")


def load() -> dict[str, Any]:
    return json.loads(PATH.read_bytes())
