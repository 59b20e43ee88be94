"""The tile sizes of the similarity's and bi-attention's kernels, by architecture, arithmetic and query length.

From sm_90 on, no tensor-core tile has more than 32 context rows. At 64, Triton compiles a product to the asynchronous
tensor-core instructions, where it has known faults: Triton 3.6 overwrites registers that a `wgmma` still reads, and on
sm_100 and later, two products that share an accumulator have given wrong results. These kernels are bound by memory and
not by arithmetic, so they lose little. The few products that have 64 rows of queries run with one pipeline stage.
"""

from typing import NamedTuple

from fastmc.backends.triton.launch import ALL_REGISTERS, HOPPER_SHARED_MEMORY


class Tiles(NamedTuple):
    rows: int  # context rows
    depth: int  # columns in one iteration of a dot product over the width
    columns: int  # columns in a tile of a result
    warps: int
    stages: int = 2
    registers: int | None = ALL_REGISTERS  # without a limit, ptxas may spill to reach a round number
    holds_context: bool = False  # whether the rows are read once, and stay in registers


class BiAttentionTiles(NamedTuple):
    attend: Tiles
    pool: Tiles  # for coattention's sums over the context, forward and backward
    backward: Tiles


class SimilarityTiles(NamedTuple):
    forward: Tiles
    backward: Tiles


class Bucket(NamedTuple):
    """A range of query lengths that share their tiles. No other length affects compilation."""

    queries: int  # query rows in a tile
    one_tile: bool  # whether the whole query fits one tile


SHORT = Bucket(queries=32, one_tile=True)
MEDIUM = Bucket(queries=64, one_tile=True)  # half precision only
LONG = Bucket(queries=32, one_tile=False)

# _AMPERE is for the GPUs that use `mma.sync` at any size, and _HOPPER for sm_90 and sm_100. An entry reads
# Tiles(rows, depth, columns, warps, stages, registers).
# Without tensor cores a product holds its operands in registers, so its depth must be small. In the LONG bucket,
# backward's loops hold many addresses in registers, which leaves few for the tiles.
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

_SIMILARITY_AMPERE = {
    #                  forward                         backward
    ("half", SHORT):  (Tiles(64, 64, 64, 4, 3, None),  Tiles(64, 64, 64, 4, 2, None)),
    ("half", MEDIUM): (Tiles(64, 64, 64, 4, 3, None),  Tiles(64, 64, 64, 4, 1, None)),
    ("half", LONG):   (Tiles(64, 64, 64, 4, 3, None),  Tiles(64, 64, 64, 4)),
    ("tf32", SHORT):  (Tiles(64, 32, 32, 4, 3, None),  Tiles(32, 32, 32, 4, 2, None)),
    ("tf32", LONG):   (Tiles(64, 32, 32, 4, 3, None),  Tiles(32, 32, 32, 4)),
    ("ieee", SHORT):  (Tiles(64, 32, 32, 4, 3, None),  Tiles(32, 32, 32, 4, 2, None)),
    ("ieee", LONG):   (Tiles(64, 32, 32, 4, 3, None),  Tiles(32, 32, 32, 4)),
}
_SIMILARITY_HOPPER = _SIMILARITY_AMPERE | {
    ("half", SHORT):  (Tiles(32, 64, 64, 4, 3, None),  Tiles(32, 64, 64, 4, 2, None)),
    ("half", MEDIUM): (Tiles(32, 64, 64, 4, 3, None),  Tiles(32, 64, 64, 4, 1, None)),
    ("half", LONG):   (Tiles(32, 64, 64, 4, 3, None),  Tiles(32, 64, 64, 4)),
    ("tf32", SHORT):  (Tiles(32, 32, 32, 4, 3, None),  Tiles(32, 32, 32, 4, 2, None)),
    ("tf32", LONG):   (Tiles(32, 32, 32, 4, 3, None),  Tiles(32, 32, 32, 4)),
}
# fmt: on
_HOLDING_POOL = Tiles(rows=32, depth=256, columns=256, warps=8, holds_context=True)


def query_bucket(length: int, arithmetic: str) -> Bucket:
    if length <= SHORT.queries:
        return SHORT
    return MEDIUM if length <= MEDIUM.queries and arithmetic == "half" else LONG


def bi_attention_tiles(
    arithmetic: str, bucket: Bucket, shared_memory: int, width: int, has_score_context: bool
) -> BiAttentionTiles:
    """The table's tiles. With a short query in half precision, a context that fits the registers is read only once."""
    tiles = BiAttentionTiles(*(_HOPPER if shared_memory >= HOPPER_SHARED_MEMORY else _AMPERE)[arithmetic, bucket])
    if (arithmetic, bucket) != ("half", SHORT) or width > _HOLDING_POOL.depth or has_score_context:
        return tiles
    return tiles._replace(attend=tiles.attend._replace(holds_context=True), pool=_HOLDING_POOL)


def similarity_tiles(arithmetic: str, bucket: Bucket, shared_memory: int) -> SimilarityTiles:
    table = _SIMILARITY_HOPPER if shared_memory >= HOPPER_SHARED_MEMORY else _SIMILARITY_AMPERE
    return SimilarityTiles(*table[arithmetic, bucket])
