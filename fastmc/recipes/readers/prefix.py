"""A view of the start of a story or dialogue, which the examples made from it can share."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any


class Prefix(Sequence[str]):
    """A sequence that reads, compares and prints like the tuple `(*texts[:length], *tail)`, without copying `texts`.

    A real tuple for each response would make a dialogue's memory grow with the square of its turns. The `repr` must
    match a tuple's, because it goes into the digest that stored runs are resumed against.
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
