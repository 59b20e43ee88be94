"""Times many cases while occupying the GPU for as short a time as possible.

Compiling takes far longer than timing: Triton's kernels, `torch.compile`, and cuDNN's plan for each shape. So
several processes first build and warm up their shares of the cases, all at once. They then take turns, and each has
the card and the processor to itself while it times.
"""

import multiprocessing
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, NamedTuple
from unittest import mock

import torch

from fastmc.runtime import choosing
from fastmc.runtime.timing import Timed, median_seconds, seconds

AUTOMATIC = "fastmc"  # the contender that lets fastmc choose
_CALLS_IN_A_GRAPH = 4  # so that the cost of starting a graph is a small part of a short call
_MAX_RESERVED_BYTES = 8 << 30  # a process empties torch's memory cache when it has reserved more than this
_ROUND_SECONDS = 0.002


@dataclass
class Contest:
    """The implementations that are compared in one case, by name."""

    calls: dict[str, Timed]
    graphed: Sequence[str] = ()  # the names of those that are also timed inside a CUDA graph
    facts: dict[str, Any] = field(default_factory=dict)  # extra entries for the case's row of results


class Case(NamedTuple):
    suite: str
    series: str  # cases of one series differ in `size` alone
    size: int
    training: bool
    build: Callable[[], Contest]


def _warm_up(case: Case) -> Contest:
    """Build a case, and run each contender once."""
    contest = case.build()
    for call in contest.calls.values():
        call()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()  # the processes share the card's memory
    return contest


def _chosen(contest: Contest) -> str:
    """Run the automatic choice, with its trials, and return the backends that it used."""
    choosing.forget_choices()
    choices: list[str] = []

    def recording_choose(*args: Any, choose: Any = choosing.choose, **options: Any) -> Any:
        choices.append((choice := choose(*args, **options)).backend)
        return choice

    with mock.patch.object(choosing, "choose", recording_choose):
        contest.calls[AUTOMATIC]()
    return "+".join(sorted(set(choices)))


def _capture_graph(call: Timed) -> Timed:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()  # `torch.cuda.graph` would collect Python's garbage first, which takes longer than all else
    try:
        for _ in range(_CALLS_IN_A_GRAPH):
            call()
    finally:
        graph.capture_end()
    return graph.replay


def _microseconds(calls: dict[str, Timed], device: str, rounds: int) -> dict[str, float]:
    """Return each call's median time."""
    for call in calls.values():
        seconds(call, [device], 3)  # by the third call, a plan and a recorded launch are in use
    times = median_seconds(calls, [device], rounds, _ROUND_SECONDS)
    return {name: round(1e6 * time, 1) for name, time in times.items()}


def _time_case(case: Case, contest: Contest, device: str, rounds: int) -> dict[str, Any]:
    row = {name: getattr(case, name) for name in ("suite", "series", "size", "training")} | contest.facts
    row["chosen"] = _chosen(contest)
    row["eager"] = _microseconds(contest.calls, device, rounds)
    if device == "cuda":
        graphs = _microseconds({name: _capture_graph(contest.calls[name]) for name in contest.graphed}, device, 3)
        row["graph"] = {name: round(time / _CALLS_IN_A_GRAPH, 1) for name, time in graphs.items()}
    return row


def _attempt(case: Case, action: Callable[..., Any], *args: Any) -> Any:
    """Return `action(case, *args)`, or None if it raises, so that one failure does not lose the other cases."""
    try:
        with torch.set_grad_enabled(case.training):
            return action(case, *args)
    except Exception:
        print(f"{case.series}, size {case.size}, failed:\n{traceback.format_exc()}", file=sys.stderr, flush=True)
        return None


def _work(cases: Sequence[Case], device: str, rounds: int, parent: Connection, stores: str) -> None:
    """Warm up this process's cases, wait for its turn, and then send the parent one row for each case."""
    torch.manual_seed(0)
    if device == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    # Trials that are timed while all the processes share the card must decide nothing, so their store is dropped.
    os.environ["XDG_CACHE_HOME"] = f"{stores}/shared"
    contests = [_attempt(case, _warm_up) for case in cases]
    if device == "cuda":
        torch.cuda.synchronize()
    parent.send("ready")
    parent.recv()
    os.environ["XDG_CACHE_HOME"] = f"{stores}/alone"
    for case in cases:
        contest = contests.pop(0)
        row = contest and _attempt(case, _time_case, contest, device, rounds)
        if device == "cuda" and torch.cuda.memory_reserved() > _MAX_RESERVED_BYTES:
            torch.cuda.empty_cache()  # each graph leaves a pool of memory behind
        parent.send(row)


def run(shares: Sequence[Sequence[Case]], device: str, rounds: int) -> Iterator[dict[str, Any] | None]:
    """Yield a row of results for each case, or None where it failed. Each share runs in its own process."""
    context, workers = multiprocessing.get_context("spawn"), []
    stores = tempfile.TemporaryDirectory()
    for share in shares:
        ours, theirs = context.Pipe()
        workers.append((context.Process(target=_work, args=(share, device, rounds, theirs, stores.name)), ours))
        workers[-1][0].start()
        theirs.close()
    for _, pipe in workers:
        pipe.poll(None)
    for share, (process, pipe) in zip(shares, workers, strict=True):
        try:
            pipe.recv()
            pipe.send("your turn")
            yield from (pipe.recv() for _ in share)
        except (EOFError, BrokenPipeError):  # the process crashed
            yield None
        process.kill()  # an orderly exit of torch's compiler takes seconds
        process.join()
    stores.cleanup()
