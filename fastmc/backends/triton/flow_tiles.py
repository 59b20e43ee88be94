"""The tiles of the similarity's and bi-attention's kernels, by architecture, arithmetic and the query's length.

From sm_90 on, no tile has more than 32 context rows. At 64, Triton moves a product to the asynchronous tensor-core
instructions, where it has known faults: Triton 3.6 overwrites registers that a `wgmma` still reads, and on sm_100
and later, two products that share an accumulator have given wrong results. These kernels wait for memory and not for
arithmetic, so they lose little. The few products that have 64 rows of queries run with one pipeline stage.
"""

from typing import NamedTuple

from fastmc.backends.triton.launch import ALL_REGISTERS, HOPPER_SHARED_MEMORY


class Tiles(NamedTuple):
    rows: int  # of the context
    depth: int  # columns in a step of a sum over the width
    columns: int  # in a tile of a result
    warps: int
    stages: int = 2
    registers: int | None = ALL_REGISTERS  # without a limit, the assembler may spill to reach a round number
    holds_context: bool = False  # whether the rows are read once, and stay in registers


class BiAttentionTiles(NamedTuple):
    attend: Tiles
    pool: Tiles  # for sums over the context that need scores
    backward: Tiles


class Bucket(NamedTuple):
    """How the query is tiled. No other length affects compilation."""

    queries: int  # rows in a tile
    one_tile: bool  # whether one tile takes them all


SHORT, MEDIUM, LONG = Bucket(32, True), Bucket(64, True), Bucket(32, False)

# A table for the cards that use `mma.sync` at any size, and one for sm_90 and sm_100. Without tensor cores a product
# keeps its operands in registers, so its sums must be short. Backward's loops over several query tiles keep many
# addresses in registers, which leaves few for the tiles.
# In IEEE float32 all three kernels must have the same depth. They then add up a score in the same order, so the scores
# that backward recomputes match the maxima and sums that forward saved, however large they are.
# fmt: off
_AMPERE = {
    #                  attend                          pool                      backward
    ("half", SHORT):  (Tiles(64, 64, 64, 4),           Tiles(32, 64, 128, 8),    Tiles(64, 32, 32, 8)),
    ("half", MEDIUM): (Tiles(64, 64, 64, 4),           Tiles(32, 64, 128, 8),    Tiles(32, 32, 32, 8)),
    ("half", LONG):   (Tiles(32, 64, 128, 8),          Tiles(32, 64, 128, 8),    Tiles(16, 32, 32, 8, 1)),
    ("tf32", SHORT):  (Tiles(32, 32, 64, 4, 2, None),  Tiles(32, 32, 128, 8),    Tiles(32, 16, 32, 8)),
    ("tf32", LONG):   (Tiles(16, 16, 64, 8),           Tiles(32, 32, 128, 8),    Tiles(16, 16, 32, 8, 1)),
    ("ieee", SHORT):  (Tiles(32, 16, 64, 4, 2, None),  Tiles(32, 16, 128, 8),    Tiles(32, 16, 32, 8)),
    ("ieee", LONG):   (Tiles(16, 16, 64, 8),           Tiles(32, 16, 128, 8),    Tiles(32, 16, 32, 8)),
}
_HOPPER = _AMPERE | {
    ("half", SHORT):  (Tiles(32, 64, 64, 4),           Tiles(32, 64, 128, 8),    Tiles(32, 32, 32, 4)),
    ("half", MEDIUM): (Tiles(32, 64, 64, 4),           Tiles(32, 64, 128, 8, 1), Tiles(32, 32, 32, 8, 1)),
}
# fmt: on
_HOLDING_POOL = Tiles(32, 256, 256, 8, holds_context=True)


def query_bucket(length: int, arithmetic: str) -> Bucket:
    if length <= SHORT.queries:
        return SHORT
    return MEDIUM if length <= MEDIUM.queries and arithmetic == "half" else LONG


def bi_attention_tiles(
    arithmetic: str, bucket: Bucket, shared_memory: int, width: int, scored_apart: bool
) -> BiAttentionTiles:
    tiles = BiAttentionTiles(*(_HOPPER if shared_memory >= HOPPER_SHARED_MEMORY else _AMPERE)[arithmetic, bucket])
    if (arithmetic, bucket) != ("half", SHORT) or width > _HOLDING_POOL.depth or scored_apart:
        return tiles
    return tiles._replace(attend=tiles.attend._replace(holds_context=True), pool=_HOLDING_POOL)


def similarity_tiles(arithmetic: str, bucket: Bucket, shared_memory: int) -> tuple[Tiles, Tiles]:
    """For forward and backward."""
    step = 64 if arithmetic == "half" else 32
    rows = 32 if shared_memory >= HOPPER_SHARED_MEMORY and arithmetic != "ieee" else 64
    backward_stages, backward_registers = 1 if bucket == MEDIUM else 2, None if bucket.one_tile else ALL_REGISTERS
    return Tiles(rows, step, step, 4, 3, None), Tiles(
        min(rows, step), step, step, 4, backward_stages, backward_registers
    )
