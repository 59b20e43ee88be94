"""The start of a story or dialogue, without a copy of it."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any


class Prefix(Sequence[str]):
    """Reads, compares and prints as the tuple `(*texts[:length], *tail)`.

    A tuple for each of a dialogue's responses would take memory in the square of its turns.
    """

    __slots__ = ("_length", "_tail", "_texts")

    def __init__(self, texts: Sequence[str], length: int, *tail: str) -> None:
        self._texts, self._length, self._tail = texts, length, tail

    def __len__(self) -> int:
        return self._length + len(self._tail)

    def __iter__(self) -> Iterator[str]:
        return itertools.chain(itertools.islice(self._texts, self._length), self._tail)

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]

    def __eq__(self, other: object) -> bool:
        return tuple(self) == other

    def __repr__(self) -> str:
        return repr(tuple(self))
