"""Word vectors as text: a word and its numbers on each line."""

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
_SAMPLE = 20  # The commonest width among this many first lines is the file's.


def read_glove(path: Path, limit: int) -> dict[str, NDArray[np.float32]]:
    """The first `limit` words. Of those that differ only in case, the first is kept."""
    vectors: dict[str, NDArray[np.float32]] = {}
    rows = ((number, _fields(line)) for number, line in read_lines(path, MAX_BYTES))
    sample = list(itertools.islice(rows, _SAMPLE))
    if sample and re.fullmatch(r"\d+ \d+", " ".join(sample[0][1]).strip()):
        del sample[0]  # word2vec and fastText start with the counts.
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
    """The first is empty if the line starts with a space, which may be its word."""
    first, *rest = line.replace("\t", " ").split(" ")
    return [first, *filter(None, rest)]


def _has_extra_number(word: list[str], numbers: list[str]) -> bool:
    """A word with spaces may end in an integer, as "route 66" does, where that is unlike the vector's numbers."""
    return len(word) > 1 and _is_number(word[-1]) and not (word[-1].isdecimal() and "." in "".join(numbers))


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
