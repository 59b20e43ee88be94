"""The reader of word vectors in text form, with a word and its numbers on each line.

A word may contain spaces, so the vector is taken from the end of the line.
"""

import itertools
import re
import statistics
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fastmc.recipes.readers.files import MIB, excerpt, malformed, read_lines
from fastmc.recipes.text import fold

MAX_BYTES = 8192 * MIB
MAX_WIDTH = 8192
_SAMPLE_LINES = 20  # The vectors' width is the commonest count of trailing numbers in this many first lines.


def read_glove(path: Path, limit: int) -> dict[str, NDArray[np.float32]]:
    """Read the vectors of the first `limit` words. Of words that `fold` makes equal, only the first is used."""
    vectors: dict[str, NDArray[np.float32]] = {}
    rows = ((number, _fields(line)) for number, line in read_lines(path, MAX_BYTES))
    sample = list(itertools.islice(rows, _SAMPLE_LINES))
    if sample and re.fullmatch(r"\d+ \d+", " ".join(sample[0][1]).strip()):
        del sample[0]  # word2vec and fastText files start with the number of words and the width.
    widths = [len([*itertools.takewhile(_is_number, reversed(fields[1:]))]) for _, fields in sample]
    width = statistics.mode(widths or [0])
    for number, fields in itertools.chain(sample, rows):
        if not width and len(fields) > 1 and not _is_number(fields[-1]):
            raise malformed(path, number, f"{excerpt(fields[-1])} is not a number")
        if not 0 < width <= MAX_WIDTH:
            raise malformed(path, number, f"must be a word and 1 to {MAX_WIDTH:,} numbers, with spaces between")
        word = [field for field in fields[:-width] if field]
        if len(fields) <= width or _has_extra_number(word, fields[-width:]):
            others = "the first word has" if widths[0] == width else "later words have"
            raise malformed(path, number, f"has {len(fields) - 1} numbers, but {others} {width}")
        try:
            with np.errstate(over="ignore"):
                vector = np.array(fields[-width:], np.float32)
        except ValueError:
            wrong = next(field for field in fields[-width:] if not _is_number(field))
            raise malformed(path, number, f"{excerpt(wrong)} is not a number") from None
        if not np.isfinite(vector).all():
            raise malformed(path, number, "has a number that is not finite")
        vectors.setdefault(fold(" ".join(word) or " "), vector)
        if len(vectors) == limit:
            break
    if not vectors:
        raise ValueError(f"{path}: no word vectors")
    return vectors


def _fields(line: str) -> list[str]:
    """Split a line at spaces and tabs. If it starts with a space, which may be its word, the first field is empty."""
    first, *rest = line.replace("\t", " ").split(" ")
    return [first, *filter(None, rest)]


def _has_extra_number(word: list[str], numbers: list[str]) -> bool:
    """Whether the word's last part is really one number too many for the vector.

    A word may end in an integer, as "route 66" does, provided that the vector's numbers have decimal points.
    """
    return len(word) > 1 and _is_number(word[-1]) and not (word[-1].isdecimal() and "." in "".join(numbers))


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
