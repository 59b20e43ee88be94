"""The one timer, for `patch(example=...)` and the benchmarks."""

import statistics
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import TypeVar

import torch

from fastmc.runtime import noise

Timed = Callable[[], object]
Devices = Collection[torch.device | str]
Seconds = tuple[float, ...]  # the times of the parts of one run
_Sample = TypeVar("_Sample")
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 30  # for `fastest`


def clock(devices: Devices) -> float:
    """Wait for `devices` to finish their work, and return the time."""
    for device in map(torch.device, devices):
        if device.type not in ("cpu", "meta"):
            torch.accelerator.synchronize(device)
    return time.perf_counter()


def seconds(call: Timed, devices: Devices, repeats: int = 1) -> float:
    start = clock(devices)
    for _ in range(repeats):
        call()
    return (clock(devices) - start) / repeats


def repeats_for(call: Timed, devices: Devices, duration: float) -> int:
    """Warm `call` up, and find how many calls fill `duration` seconds."""
    call()
    if (once := seconds(call, devices)) > duration:
        return 1
    return max(1, int(duration / min(once, seconds(call, devices))))


def in_turns(
    samplers: Sequence[Callable[[], _Sample]], rounds: int, most_rounds: int = 0, budget: float = 0.0
) -> list[Sequence[_Sample]]:
    """Collect each function's samples. The functions take turns, so that all meet the same load on the machine.

    After `rounds`, up to `most_rounds` are run for as long as they take under `budget` seconds in all.
    """
    deadline, samples = time.perf_counter() + budget, list[list[_Sample]]()
    while len(samples) < rounds or (len(samples) < most_rounds and time.perf_counter() < deadline):
        samples.append([sample() for sample in samplers])
    return list(zip(*samples, strict=True))


def median_seconds(
    calls: Mapping[str, Timed], devices: Devices, rounds: int = 7, duration: float = 0.04
) -> dict[str, float]:
    """Each call's median time, over rounds in which it runs for about `duration` seconds."""
    samplers = [partial(seconds, call, devices, repeats_for(call, devices, duration)) for call in calls.values()]
    samples = in_turns(samplers, rounds)
    for times in samples:
        noise.note_rounds(times)
    return dict(zip(calls, map(statistics.median, samples), strict=True))


def fastest(*samplers: Callable[[], Seconds]) -> list[Seconds]:
    """The fastest round of each function, which returns the times of its own parts.

    Taking the fastest leaves out compilation, and interference from other programs.
    """
    samples = in_turns(samplers, _FEWEST_ROUNDS, _MOST_ROUNDS, budget=0.2)
    for rounds in samples:
        noise.note_rounds([sum(parts) for parts in rounds])
    return [min(rounds, key=sum) for rounds in samples]
