"""Times other sizes, thread counts and dtypes, and rewrites that table of the manual: `python -m bench.sweep`."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from bench.report import rewrite, table
from fastmc.benchmarks import measure, workloads
from fastmc.benchmarks.workloads import RESPONSES, STORIES, Setting, Workload, exactly

# (batch, hidden size or width). The largest pair is left out for its running time.
SIZES = [(batch, size) for batch in (1, 32, 2048) for size in (8, 80, 512) if batch * size < 2**20]
FAMILIES: dict[str, Callable[[Setting, int, int], Workload]] = {
    "similarity": workloads.similarity,
    "bi-attention": partial(workloads.bi_attention, mode="max"),
    "gated GRU": partial(workloads.gated_gru, mode="dmn", steps=STORIES),
    "episodic memory": workloads.episodic_memory,
    "BiLSTM": partial(workloads.encoder, kind="LSTM", steps=STORIES),
    "BiLSTM, one step": partial(workloads.encoder, kind="LSTM", steps=exactly(1)),
    "response attention": lambda at, batch, size: workloads.attention(at, batch, None, RESPONSES, True, width=size),
    "causal attention, 128": lambda at, batch, size: workloads.attention(
        at, min(batch, 32), None, exactly(128), True, width=size
    ),
}


def speed_ups(work: Workload) -> Iterator[str]:
    for training in (False, True):
        with torch.set_grad_enabled(training):
            times = measure.median_seconds(measure.contenders(work, training, compile=False), "cpu", rounds=3)
        ours = times.pop(measure.OURS)
        ratio = round(min(times.values()) / ours, 1)
        yield f"**{ratio}**" if ratio < 1 else str(ratio)


def main() -> None:
    measure.keep_memory_warm()
    threads = torch.get_num_threads()
    columns = [(f"{batch} x {size}", batch, size, torch.float32, threads) for batch, size in SIZES]
    columns += [("32 x 80, one thread", 32, 80, torch.float32, 1)]
    columns += [(f"32 x {size}, bfloat16", 32, size, torch.bfloat16, threads) for size in (80, 512)]
    rows = []
    for label, batch, size, dtype, count in columns:
        torch.set_num_threads(count)
        cells = []
        for build in FAMILIES.values():
            torch.manual_seed(0)
            cells.append(" / ".join(speed_ups(build(Setting("cpu", dtype), batch, size))))
        rows.append([label, *cells])
        print(*rows[-1], sep=" | ", flush=True)
    rewrite({"sweep": table(["batch x size", *FAMILIES], rows)})


if __name__ == "__main__":
    main()
