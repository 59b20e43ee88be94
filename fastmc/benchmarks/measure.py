"""Prepares the calls to time, compares their results with PyTorch's, and measures the machine's peak rates."""

import ctypes
import platform
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import fastmc
from fastmc import backends
from fastmc.benchmarks.workloads import Call, Workload
from fastmc.runtime.comparing import worst_error
from fastmc.runtime.timing import Timed, median_seconds

OURS = "fastmc"


def spare_the_peers() -> None:
    """Remove two costs that slow stock torch more than a fused kernel, and so would flatter fastmc.

    Denormal numbers are flushed to zero, and glibc stops returning memory, so temporaries cause no page faults.
    Call this before torch starts its threads, which inherit the flushing. It lasts until the process ends.
    """
    torch.set_flush_denormal(True)
    m_trim_threshold, m_mmap_max = -1, -4  # from glibc's malloc.h
    with suppress(AttributeError):  # Other C libraries have no mallopt.
        libc = ctypes.CDLL(None)
        libc.mallopt(m_mmap_max, 0)
        libc.mallopt(m_trim_threshold, 2**31 - 1)


def with_pass(call: Call, work: Workload, training: bool, upstream: Tensor) -> Callable[[], list[Tensor | None]]:
    """`call` alone, or followed by its backward pass if `training`."""
    if training:
        return lambda: list(torch.autograd.grad(call(), work.leaves, upstream, allow_unused=True))
    return lambda: [call()]


def contenders(work: Workload, training: bool, *, compile: bool, extras: bool = False) -> dict[str, Timed]:
    """The calls to time, fastmc's first. Build and run them with gradients on only if `training`."""
    calls = {OURS: work.ours, **work.peers, **(work.compiled() if compile else {}), **(work.extras if extras else {})}
    upstream = torch.randn_like(work.ours())
    timed: dict[str, Timed] = {name: with_pass(call, work, training, upstream) for name, call in calls.items()}
    if work.graphed and upstream.is_cuda:
        timed[f"{work.graphed} in a graph"] = _captured(timed[work.graphed])
    return timed


def _captured(call: Timed) -> Timed:
    """`call` as the replay of a CUDA graph."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()  # libraries set themselves up on first use, which a capture forbids
    with torch.cuda.graph(graph, stream=stream):
        call()
    return graph.replay


def error(work: Workload, training: bool) -> float:
    """The largest difference from PyTorch's result, as a share of max(1, largest value).

    With dropout the comparison is with the reference backend, which draws the same mask.
    """
    upstream = torch.randn_like(work.ours())

    def results(call: Call) -> list[Tensor]:
        with torch.random.fork_rng(devices=[upstream.device] if upstream.is_cuda else []):
            return [x.detach().double() for x in with_pass(call, work, training, upstream)() if x is not None]

    got = results(work.ours)
    with fastmc.use_backend("reference"):
        expected = results(work.ours if work.random else next(iter(work.peers.values())))
    return worst_error(got, expected, floor=1).relative


class Limits(NamedTuple):
    """The machine's peak rates, from which follows the least time that a workload could take."""

    flops: float  # per second, in a matrix product
    bandwidth: float  # bytes per second, read and written, in a copy larger than the caches

    @staticmethod
    def measure(device: str, dtype: torch.dtype) -> "Limits":
        size = 1024 if device == "cpu" else 4096
        square, block = torch.randn(size, size, device=device).to(dtype), torch.ones(2, 2**25, device=device)
        products: dict[str, Timed] = {"torch": lambda: square @ square}
        if device == "cpu":
            # Torch's BLAS leaves the widest vectors unused on some processors, so our own product is tried too.
            rows, weight = torch.randn(64, 256, 256).to(dtype), square.new_ones(3 * 256)  # as much work as the square's
            products[OURS] = lambda: fastmc.trilinear_similarity(rows, rows, weight)
        times = median_seconds({**products, "copy": lambda: block[0].copy_(block[1])}, [device])
        return Limits(2 * size**3 / min(times[name] for name in products), block.nbytes / times["copy"])

    def floor(self, work: Workload, training: bool) -> float:
        """Seconds for the arithmetic or for the unavoidable memory traffic, whichever is longer."""
        moved = work.read_bytes + work.ours().nbytes
        if training:  # backward reads the inputs and the output's gradient, and writes the inputs' gradients
            moved = 2 * moved + sum(x.nbytes for x in work.leaves)
        return max(work.flops * (3 if training else 1) / self.flops, moved / self.bandwidth)


def hardware(device: str) -> str:
    if device != "cpu":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{name}, {backends.cpu.describe()}"
