"""The tiles of the recurrent kernels, by architecture, arithmetic and size. It imports no Triton, for routing's sake.

An arithmetic is "half", "tf32" or "ieee". A card is known by the bytes of shared memory that a program may use.
"""

import math
from typing import NamedTuple

GATES = {"gru": 3, "dmn": 3, "augru": 3, "agru": 2, "lstm": 4}


class Architecture(NamedTuple):
    shared_memory: int  # KB for one program
    weight_registers: int  # of a thread's 255, those that one sample's loop can give to the weights and not spill
    weight_cache: int  # KB of weights that the first-level cache keeps from one step to the next
    weight_shared_memory: int  # KB of weights that fit beside the tiles of a loop on tensor cores
    many_sequences: int  # From here on, one program for each sequence needs so many waves that tensor cores win.


# fmt: off
ARCHITECTURES = {
    #                     shared  registers  cache  weights  many
    "sm_90": Architecture(227,    168,       128,   128,     512),
    "sm_80": Architecture(163,    168,       128,   96,      512),
    "sm_86": Architecture(99,     168,       64,    48,      256),  # also sm_89 and sm_120
}
# fmt: on


class LoopTiles(NamedTuple):
    rows: int  # samples in a program
    columns: int  # outputs in a tile of the weights
    depth: int  # inputs in a tile of the weights
    warps: int
    stages: int
    strip: int = 1  # inputs in a strip of one sample's product
    held: int = 0  # blocks of the weights that are loaded once; 0 if they are streamed


class ProductTiles(NamedTuple):
    """For `[rows, depth] @ [depth, columns]`."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


LARGEST_RESIDENT = 128  # hidden size
LARGEST_FUSED_INPUT = 128  # A wider input is projected by a launch of its own, which the whole card shares.
WIDE = 1
LANES = 2  # threads for each output of one sample's product

# fmt: off
STREAMED = {
    #                 rows  columns  depth  warps  stages
    "half": LoopTiles(16,   64,      64,    8,     3),
    "tf32": LoopTiles(16,   64,      32,    8,     3),
    "ieee": LoopTiles(4,    128,     16,    4,     3),
}
STREAMED_STORY = LoopTiles(1, 128, 32, 8, 1)

# The largest tiles of each product. Inside a time loop's kernel, a product has that kernel's warps.
PRODUCTS = {
    #                                          rows  columns  depth  warps  stages
    ("linear", "half"):           ProductTiles(64,   128,     32,    4,     3),
    ("linear", "tf32"):           ProductTiles(32,   128,     32,    4,     3),
    ("linear", "ieee"):           ProductTiles(64,   64,      16,    4,     3),
    ("weight gradient", "half"):  ProductTiles(64,   64,      64,    4,     1),
    ("weight gradient", "tf32"):  ProductTiles(32,   64,      32,    4,     1),
    ("weight gradient", "ieee"):  ProductTiles(64,   64,      16,    4,     1),
    ("gate weight gradient", "half"):  ProductTiles(32,   32,      64,    4,     1),
    ("gate weight gradient", "tf32"):  ProductTiles(32,   32,      32,    4,     1),
    ("gate weight gradient", "ieee"):  ProductTiles(32,   32,      32,    2,     1),
    ("gate scores", "half"):    ProductTiles(32,   128,     32,    0,     3),
    ("gate scores", "tf32"):    ProductTiles(32,   128,     16,    0,     3),
    ("gate scores", "ieee"):    ProductTiles(16,   128,     16,    0,     3),
    ("inside a loop", "half"):    ProductTiles(32,   128,     32,    0,     3),
    ("inside a loop", "tf32"):    ProductTiles(32,   128,     16,    0,     3),
    ("inside a loop", "ieee"):    ProductTiles(16,   128,     16,    0,     3),
}
# fmt: on


def architecture(shared_memory: int) -> Architecture:
    fitting = (x for x in ARCHITECTURES.values() if x.shared_memory * 1024 <= shared_memory)
    return next(fitting, ARCHITECTURES["sm_86"])


def _covering(width: int) -> int:
    """The smallest tile that covers `width`."""
    return max(16, 1 << (width - 1).bit_length())


def _strip(size: int, weight_bytes: int) -> int:
    """Each of an output's threads takes as many adjacent weights as it can load at once."""
    return LANES * math.gcd(size, 4) * WIDE


def _one_sample(cell: str, size: int, weight_bytes: int, card: Architecture) -> LoopTiles | None:
    if size > LARGEST_RESIDENT:
        return None
    columns, strip = _covering(size), _strip(size, weight_bytes)
    registers_per_block = math.ceil(size / strip) * strip // 2
    held = min(GATES[cell], card.weight_registers // registers_per_block)
    if (GATES[cell] - held) * size * size * weight_bytes > card.weight_cache * 1024:
        return None
    return LoopTiles(1, columns, columns, warps=columns // 16, stages=1, strip=strip, held=held)


def _tensor_cores(cell: str, size: int, arithmetic: str, card: Architecture) -> LoopTiles | None:
    columns = _covering(size)
    weights = GATES[cell] * columns * columns * (2 if arithmetic == "half" else 4)
    if arithmetic == "ieee" or size > LARGEST_RESIDENT or weights > card.weight_shared_memory * 1024:
        return None
    return LoopTiles(16, columns, columns, warps=columns // 16, stages=1, held=GATES[cell])


def loop_tiles(
    cell: str, size: int, arithmetic: str, shared_memory: int, weight_bytes: int, sequences: int
) -> LoopTiles:
    """For a layer whose weight_hh has elements of `weight_bytes`. `sequences` is the batch times the directions."""
    card = architecture(shared_memory)
    alone, together = _one_sample(cell, size, weight_bytes, card), _tensor_cores(cell, size, arithmetic, card)
    resident = (together or alone) if sequences >= card.many_sequences else (alone or together)
    return resident or STREAMED[arithmetic]


def story_tiles(cell: str, size: int, shared_memory: int, weight_bytes: int) -> LoopTiles:
    """For the episodic memory, in which a program always takes one story."""
    resident = _one_sample(cell, size, weight_bytes, architecture(shared_memory))
    return resident or STREAMED_STORY._replace(strip=_strip(size, weight_bytes))


def weights_stay_on_chip(cell: str, size: int, arithmetic: str, shared_memory: int) -> bool:
    """Whether a loop reads weight_hh from outside the multiprocessor only once, even if that weight is float32.

    `cell` is "gru", "lstm" or a mode of the gated GRU, and `size` the hidden size.
    """
    return loop_tiles(cell, size, arithmetic, shared_memory, weight_bytes=4, sequences=1).held > 0


def product_tiles(use: str, arithmetic: str, rows: int | None, columns: int, depth: int | None) -> ProductTiles:
    """The table's tiles, cut down to those extents of the product that are widths. The others are None."""
    tiles = PRODUCTS[use, arithmetic]
    return tiles._replace(
        rows=min(tiles.rows, _covering(rows or tiles.rows)),
        columns=min(tiles.columns, _covering(columns)),
        depth=min(tiles.depth, _covering(depth or tiles.depth)),
    )
