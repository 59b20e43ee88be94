"""Counts the instructions that the forward kernel executes in its main loop: sm_90, bfloat16, width 64.

`python -m tests.cuda_backend.main_loop` prints the counts for the installed module. They need no GPU: the emulator
says which kernel a call launches and with what argument, and sass.py follows a warp through that kernel's code.
"""

import ctypes
import functools
import itertools

import torch

import fastmc
from tests.cuda_backend import binary, sass
from tests.emulator import device

LENGTH = 512
TILE_PRODUCTS = 2 * (32 // 16) * (64 // 8) * (64 // 16)  # the mma instructions of a tile of 32 queries by 64 keys


_BIAS = torch.zeros(1, 1, 1, LENGTH, dtype=torch.bfloat16)
_FLAGS = torch.ones(1, LENGTH, dtype=torch.bool)
OPTIONS = {
    "plain": {},
    "dropout": {"dropout_p": 0.1},
    "per-key bias": {"attn_mask": _BIAS},
    "per-key bool mask": {"attn_mask": _FLAGS},
    "per-key bias and key_mask": {"attn_mask": _BIAS.float(), "key_mask": _FLAGS},
    "the same with dropout": {"attn_mask": _BIAS.float(), "key_mask": _FLAGS, "dropout_p": 0.1},
    "full bias": {"attn_mask": _BIAS.repeat(1, 1, LENGTH, 1)},
}
# A call gets tall tiles only if they fill the device.
MULTIPROCESSORS = {"regular": 132, "tall": 1}


@functools.cache
def listings():
    return binary.by_kernel(binary.dump("-sass", "-arch", "sm_90"))


def launch_of(options, multiprocessors):
    """Return the role of the kernel that a call launches, and the bytes of its `Params`."""
    arguments = []
    interceptor = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t)
    record = interceptor(lambda address, size: arguments.append(ctypes.string_at(address, size)))
    x = torch.zeros(1, 1, LENGTH, 64, dtype=torch.bfloat16)
    with device.emulated(architecture=90, multiprocessors=multiprocessors) as emulator, fastmc.use_backend("cuda"):
        emulator.library.emulator_intercept(record)
        fastmc.masked_attention(x, x, x, **options)
        [(_, role)] = emulator.kernels_run()
        emulator.reset()
    return role, arguments[0]


def count(options, tiles):
    """Count a warp's instructions in one iteration of the main loop, scaled to a tile of 32 queries by 64 keys."""
    role, argument = launch_of(options, MULTIPROCESSORS[tiles])
    code = sass.parse(listings()[binary.Kernel(90, "bfloat16", role, 64)])
    names = (instruction.name for instruction in sass.issued(code, argument, block=0, warp=0))
    stretches = (list(group) for is_barrier, group in itertools.groupby(names, "BAR".__eq__) if not is_barrier)
    iterations = (["BAR", *stretch] for stretch in stretches if "HMMA" in stretch)
    iteration = next(itertools.islice(iterations, 1, None))  # the second, which also prefetches a later chunk
    assert "LDGSTS" in iteration
    return len(iteration) * TILE_PRODUCTS // iteration.count("HMMA")


if __name__ == "__main__":
    counts = {name: {tiles: count(options, tiles) for tiles in MULTIPROCESSORS} for name, options in OPTIONS.items()}
    print(f"{'':26}" + "".join(f"{tiles + ' tiles':>16}" for tiles in MULTIPROCESSORS))
    for name, row in counts.items():
        print(f"{name:26}" + "".join(f"{n:8}{n / counts['plain'][tiles]:7.2f}x" for tiles, n in row.items()))
