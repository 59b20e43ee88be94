"""Timing two versions of the same work against each other."""

import time
from collections.abc import Callable, Collection

import torch

from fastmc.adapters.trial.state import accelerators

_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 30
_BUDGET = 0.2  # After this many seconds no new round starts, once the fewest rounds have run.

Seconds = tuple[float, ...]


def clock(devices: Collection[torch.device]) -> float:
    """Wait for `devices` to finish their work, and return the time."""
    for device in accelerators(devices):
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def time_alternately(first: Callable[[], Seconds], second: Callable[[], Seconds]) -> tuple[Seconds, Seconds]:
    """The fastest round of each function. A function returns the times of its own parts, which are ranked by their sum.

    The functions take turns, so that both meet the same load on the machine. Taking the fastest round leaves out
    compilation and interference from other programs.
    """
    start, rounds = time.perf_counter(), list[tuple[Seconds, Seconds]]()
    while len(rounds) < _FEWEST_ROUNDS or (len(rounds) < _MOST_ROUNDS and time.perf_counter() - start < _BUDGET):
        rounds.append((first(), second()))
    return min((x for x, _ in rounds), key=sum), min((y for _, y in rounds), key=sum)
