"""Timing two versions of a piece of work beside each other."""

import time
from collections.abc import Callable, Collection

import torch

from fastmc.adapters.state import accelerators

_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 30
_BUDGET = 0.2  # seconds, after which no more rounds than the fewest are begun

Seconds = tuple[float, ...]


def clock(devices: Collection[torch.device]) -> float:
    """The time once `devices` have finished their work."""
    for device in accelerators(devices):
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def race(first: Callable[[], Seconds], second: Callable[[], Seconds]) -> tuple[Seconds, Seconds]:
    """The best round of each function, which returns the times of its own parts.

    They take turns, so that both meet the same load. The best round leaves out compilation and other programs' work.
    """
    start, rounds = time.perf_counter(), list[tuple[Seconds, Seconds]]()
    while len(rounds) < _FEWEST_ROUNDS or (len(rounds) < _MOST_ROUNDS and time.perf_counter() - start < _BUDGET):
        rounds.append((first(), second()))
    return min((x for x, _ in rounds), key=sum), min((y for _, y in rounds), key=sum)
