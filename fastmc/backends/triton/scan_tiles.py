"""The tile sizes of the recurrent kernels, by architecture, arithmetic and hidden size.

The arithmetic is "half", "tf32" or "ieee". A GPU is identified by the bytes of shared memory that a program may use.
`kernels/state_product.py` explains strips. This module does not import Triton, so that routing can use it without.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fastmc.cells import CELLS

GATES = {name: cell.gates for name, cell in CELLS.items()}
LARGEST_FUSED_INPUT = 128  # A wider input is projected by a launch of its own, which uses the whole GPU.

# How many of a thread's 255 registers a one-sample loop can use for weights without spilling.
REGISTERS_FOR_ALL = 168  # if it holds all the weights
REGISTERS_FOR_SOME = 168  # if not, in backward: for the held weights, plus the rest of one block while it is loaded


class Architecture(NamedTuple):
    shared_memory: int  # KB for one program
    multiprocessors: int  # on a typical GPU
    forward_registers: int  # REGISTERS_FOR_SOME for forward, which also holds much of the state
    weight_cache: int  # KB of weights that stay in the L1 cache from one step to the next
    weight_shared_memory: int  # KB of weights that fit beside the tiles of a loop on tensor cores


class Resident(NamedTuple):
    """The settings of a time loop whose state fits one tile, for hidden sizes up to `largest_size`."""

    largest_size: int
    columns: int
    warps: int
    lanes: int  # threads that share an output of one sample's product in forward; in backward it is always two
    tensor_cores_from: int  # sequences for each multiprocessor from which a program takes 16, on tensor cores


class LoopTiles(NamedTuple):
    rows: int  # samples in a program
    columns: int  # outputs in a tile of the weights
    depth: int  # inputs in a tile of the weights
    warps: int
    stages: int
    strip: int = 1  # inputs in a strip of one sample's product
    held: int = 0  # inputs whose weights are loaded once; 0 if all are streamed


class ProductTiles(NamedTuple):
    """The tiles of a product `[rows, depth] @ [depth, columns]`."""

    rows: int
    columns: int
    depth: int
    stages: int
    warps: int = 4  # Inside a time loop's kernel, a product has that kernel's warps instead.


# fmt: off
ARCHITECTURES = {
    #                                              weights in:
    #                     shared  multiprocessors  registers  cache  shared
    "sm_90": Architecture(227,    132,             152,       192,   96),
    "sm_80": Architecture(163,    108,             120,       128,   96),
    "sm_86": Architecture(99,     72,              152,       80,    48),  # also sm_89 and sm_120
}

RESIDENT = [
    #        size  columns  warps  lanes  tensor cores from
    Resident(16,   16,      1,     2,     40),
    Resident(32,   32,      2,     2,     20),
    Resident(64,   64,      4,     2,     10),
    Resident(96,   128,     8,     2,     5),
    Resident(128,  128,     8,     4,     5),
]

STREAMED = {
    #                 rows  columns  depth  warps  stages
    "half": LoopTiles(16,   64,      64,    8,     3),
    "tf32": LoopTiles(16,   64,      32,    8,     3),
    "ieee": LoopTiles(4,    128,     16,    4,     3),
}
STREAMED_STORY = {  # for the episodic memory
    #                     rows  columns  depth  warps  stages  strip
    "forward":  LoopTiles(1,    128,     64,    8,     1,      16),
    "backward": LoopTiles(1,    128,     32,    8,     1,      8),
}

# The largest tiles of each product. On tensor cores they have under 64 rows, which keeps Hopper from using `wgmma`:
# Triton 3.6 has known faults around that instruction, and these products are a small part of a call.
PRODUCTS = {
    #                                               rows  columns  depth  stages
    ("projection", "half"):            ProductTiles(32,   128,     32,    3),
    ("projection", "tf32"):            ProductTiles(32,   128,     32,    3),
    ("projection", "ieee"):            ProductTiles(64,   64,      16,    3),
    ("input gradient", "half"):        ProductTiles(32,   128,     32,    3),
    ("input gradient", "tf32"):        ProductTiles(32,   64,      32,    3),
    ("input gradient", "ieee"):        ProductTiles(64,   64,      16,    3),
    ("weight gradient", "half"):       ProductTiles(32,   128,     64,    1),
    ("weight gradient", "tf32"):       ProductTiles(32,   64,      32,    1),
    ("weight gradient", "ieee"):       ProductTiles(64,   64,      16,    1),
    ("gate weight gradient", "half"):  ProductTiles(32,   32,      64,    1),
    ("gate weight gradient", "tf32"):  ProductTiles(32,   32,      32,    1),
    ("gate weight gradient", "ieee"):  ProductTiles(32,   32,      32,    1, warps=2),
    ("fused projection", "half"):      ProductTiles(32,   128,     32,    3),
    ("fused projection", "tf32"):      ProductTiles(32,   128,     16,    3),
    ("fused projection", "ieee"):      ProductTiles(32,   128,     16,    3),
    ("gate scores", "half"):           ProductTiles(32,   128,     32,    3),
    ("gate scores", "tf32"):           ProductTiles(32,   128,     16,    3),
    ("gate scores", "ieee"):           ProductTiles(16,   128,     16,    3),
    ("gate scores backward", "half"):  ProductTiles(16,   128,     32,    3),
    ("gate scores backward", "tf32"):  ProductTiles(16,   128,     16,    3),
    ("gate scores backward", "ieee"):  ProductTiles(16,   128,     16,    3),
}
# fmt: on
UNALIGNED_DEPTH = 16  # Rows that cannot be loaded as vectors take registers for each element's address.


def architecture(shared_memory: int) -> Architecture:
    fitting = (x for x in ARCHITECTURES.values() if x.shared_memory * 1024 <= shared_memory)
    return next(fitting, ARCHITECTURES["sm_86"])


def _resident(size: int) -> Resident | None:
    return next((x for x in RESIDENT if size <= x.largest_size), None)


def _held_strips(gates: int, strips: int, registers: int, registers_for_some: int) -> int:
    """How many strips of each block stay in registers, if one strip costs a thread `registers`."""
    if gates * strips * registers <= REGISTERS_FOR_ALL:
        return strips
    # One block counts in full, since the rest of it is loaded at each step.
    return (registers_for_some // registers - strips) // (gates - 1)


def _one_sample(cell: str, size: int, gpu: Architecture, backward: bool) -> LoopTiles | None:
    """The tiles for one sample in a program, or None if the weights do not fit the registers and the L1 cache."""
    if (tiles := _resident(size)) is None:
        return None
    # A lane takes up to four adjacent weights, as many as the rows' alignment lets it load at once.
    strip = (2 if backward else tiles.lanes) * math.gcd(size, 4)
    registers = strip * tiles.columns // (32 * tiles.warps)
    registers_for_some = REGISTERS_FOR_SOME if backward else gpu.forward_registers
    held = strip * _held_strips(GATES[cell], math.ceil(size / strip), registers, registers_for_some)
    if GATES[cell] * (size - held) * size * 4 > gpu.weight_cache * 1024:
        return None
    return LoopTiles(1, tiles.columns, tiles.columns, tiles.warps, stages=1, strip=strip, held=held)


def _tensor_cores(cell: str, size: int, arithmetic: str, gpu: Architecture) -> LoopTiles | None:
    """The tiles for 16 samples in a program, or None without tensor cores or enough shared memory for the weights."""
    if (tiles := _resident(size)) is None or arithmetic == "ieee":
        return None
    if GATES[cell] * tiles.columns**2 * (2 if arithmetic == "half" else 4) > gpu.weight_shared_memory * 1024:
        return None
    return LoopTiles(16, tiles.columns, tiles.columns, warps=tiles.columns // 8, stages=1, held=tiles.columns)


def large_batch(size: int, shared_memory: int) -> int | None:
    """The number of sequences from which a loop of this hidden size may use tensor cores, or None if none does."""
    resident = _resident(size)
    return None if resident is None else resident.tensor_cores_from * architecture(shared_memory).multiprocessors


def loop_tiles(cell: str, size: int, arithmetic: str, shared_memory: int, sequences: int, backward: bool) -> LoopTiles:
    """Choose the time loop's form and tiles. `sequences` is the batch size times the number of directions."""
    gpu, threshold = architecture(shared_memory), large_batch(size, shared_memory)
    is_large_batch = threshold is not None and sequences >= threshold
    on_tensor_cores = _tensor_cores(cell, size, arithmetic, gpu) if is_large_batch else None
    return on_tensor_cores or _one_sample(cell, size, gpu, backward) or STREAMED[arithmetic]


def story_tiles(cell: str, size: int, shared_memory: int, backward: bool) -> LoopTiles:
    """The time loop's tiles in the episodic memory, where a program always takes one sample."""
    resident = _one_sample(cell, size, architecture(shared_memory), backward)
    return resident or STREAMED_STORY["backward" if backward else "forward"]


def product_tiles(
    use: str, arithmetic: str, rows: int | None, columns: int, depth: int | None, widths: Sequence[int]
) -> ProductTiles:
    """The table's tiles, cut down to the product's extents. An extent is None if it is not known at compile time.

    `widths` are the widths of the tensors that the product reads, which decide whether it can use vector loads.
    """

    def fitted(tile: int, width: int | None) -> int:
        return tile if width is None else min(tile, max(16, 1 << (width - 1).bit_length()))

    tiles = PRODUCTS[use, arithmetic]
    if any(width % 4 for width in widths):
        tiles = tiles._replace(depth=UNALIGNED_DEPTH)
    return tiles._replace(
        rows=fitted(tiles.rows, rows), columns=fitted(tiles.columns, columns), depth=fitted(tiles.depth, depth)
    )
