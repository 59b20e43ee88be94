"""Finding an answer in its passage, when the stated offset may be missing, wrong or counted in another unit."""

import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

from fastmc.recipes.text import spans

_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")  # "3.5" and "5,000" are several tokens, but one word.


class Unit(NamedTuple):
    """What an offset counts: pieces of `size` bytes of the passage in this encoding."""

    encoding: str
    size: int

    def to_characters(self, passage: str, offset: int) -> int:
        before = passage.encode(self.encoding, "replace")[: offset * self.size]
        return len(before.decode(self.encoding, "ignore"))


# SQuAD counts characters, but tools in JavaScript or Java count UTF-16 units, and those in Go or Rust count bytes.
_UNITS = (Unit("utf-32-le", 4), Unit("utf-16-le", 2), Unit("utf-8", 1))


def likeliest_units(answers: Iterable[tuple[str, str, int]]) -> list[Unit]:
    """Sort the units by how many of a file's answers they fit. Each answer is its passage, its text and its offset."""
    fits = dict.fromkeys(_UNITS, 0)
    for passage, text, offset in answers:
        for unit in _UNITS:
            fits[unit] += passage.startswith(text, unit.to_characters(passage, offset))
    return sorted(_UNITS, key=lambda unit: -fits[unit])


def locate(passage: str, text: str, offset: int | None, units: list[Unit]) -> tuple[int, str] | None:
    """Return an answer's offset in characters, and the passage's spelling of it.

    The best occurrence is one at `offset` in any of the units, then a whole word, then one that is spelt like `text`,
    and then the nearest.
    """
    stated = [] if offset is None else [unit.to_characters(passage, offset) for unit in units]
    if stated and passage.startswith(text, stated[0]):
        return stated[0], text
    loose, near = _any_spelling(text), stated[0] if stated else 0
    at_offset = [place for start in stated if (place := loose.match(passage, start))]
    places = [*re.finditer(re.escape(text), passage), *at_offset, *loose.finditer(passage)]
    word_spans = [*spans(passage), *(number.span() for number in _NUMBER.finditer(passage))]
    inside_words = {index for start, end in word_spans for index in range(start + 1, end)}

    def faults(place: re.Match[str]) -> tuple[int, ...]:
        cuts_a_word = not inside_words.isdisjoint(place.span())
        return place.start() not in stated, cuts_a_word, place[0] != text, abs(place.start() - near)

    best = min(places, key=faults, default=None)
    return (best.start(), best[0]) if best else None


def locate_nearest(passage: str, text: str, offset: int | None) -> tuple[int, str] | None:
    """Do what `locate` does for runs of revision 1: count in characters, and take the nearest occurrence."""
    start, loose = offset or 0, _any_spelling(text)
    if passage.startswith(text, start):
        return start, text
    here = loose.match(passage, start)
    places = [here] if here else [*re.finditer(re.escape(text), passage)] or [*loose.finditer(passage)]
    nearest = min(places, key=lambda place: abs(place.start() - start), default=None)
    return (nearest.start(), nearest[0]) if nearest else None


def _any_spelling(text: str) -> re.Pattern[str]:
    """Match `text` in any case, with any spaces between its words, and in either Unicode form."""
    forms = dict.fromkeys([text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)])
    return re.compile("|".join(r"\s+".join(map(re.escape, form.split())) for form in forms), re.IGNORECASE)
