"""Word vectors as text: a word and its numbers on each line."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fastmc.recipes.readers.files import MIB, excerpt, malformed, read_lines
from fastmc.recipes.text import fold

MAX_BYTES = 8192 * MIB
MAX_WIDTH = 8192


def read_glove(path: Path, limit: int) -> dict[str, NDArray[np.float32]]:
    """The first `limit` words. Of those that differ only in case, the first is kept."""
    vectors: dict[str, NDArray[np.float32]] = {}
    width = 0
    for number, line in read_lines(path, MAX_BYTES):
        fields = [field for field in line.replace("\t", " ").split(" ") if field]
        if not width and len(fields) == 2 and all(map(str.isdecimal, fields)):
            continue  # word2vec and fastText start with the counts
        width = width or len(fields) - 1
        if not 0 < width <= MAX_WIDTH:
            raise malformed(path, number, f"must be a word and 1 to {MAX_WIDTH:,} numbers, with spaces between")
        # A few of GloVe's words have spaces in them, but none ends in a number.
        if len(fields) <= width or (len(fields) > width + 1 and _is_number(fields[-width - 1])):
            raise malformed(path, number, f"has {len(fields) - 1} numbers, but the first word has {width}")
        try:
            with np.errstate(over="ignore"):
                vector = np.array(fields[-width:], np.float32)
        except ValueError:
            wrong = next(field for field in fields[-width:] if not _is_number(field))
            raise malformed(path, number, f"{excerpt(wrong)} is not a number") from None
        if not np.isfinite(vector).all():
            raise malformed(path, number, "has a number that is not finite")
        vectors.setdefault(fold(" ".join(fields[:-width])), vector)
        if len(vectors) == limit:
            break
    if not vectors:
        raise ValueError(f"{path}: no word vectors")
    return vectors


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
