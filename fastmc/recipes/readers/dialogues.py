"""Dialogues: DailyDialog lines, Ubuntu CSV, or bAbI stories. The first line tells which."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from fastmc.recipes.console import say
from fastmc.recipes.readers.babi import parse_babi
from fastmc.recipes.readers.files import MIB, excerpt, malformed, read_lines

MAX_BYTES = 2048 * MIB
MAX_TURNS = 1_000
END_OF_UTTERANCE, END_OF_TURN = "__eou__", "__eot__"
Lines = Iterable[tuple[int, str]]


class Exchange(NamedTuple):
    """One response, with the turns before it."""

    context: tuple[str, ...]
    response: str = ""
    relevant: tuple[int, ...] = ()  # indices into context, where the file gives them
    group: int = 0  # shared by the responses of one dialogue


def read_dialogues(path: Path) -> list[Exchange]:
    rest = read_lines(path, MAX_BYTES)
    number, first = next(rest, (1, ""))
    if re.fullmatch(r"sep=.\s*", first):  # a spreadsheet's hint
        number, first = next(rest, (1, ""))
    lines = itertools.chain([(number, first)], rest)
    if END_OF_UTTERANCE in first:
        exchanges = list(_daily_dialog(path, lines))
    elif delimiters := [mark for mark in ",;\t" if "context" in _names(first.replace('"', "").split(mark))]:
        exchanges = list(_ubuntu(path, lines, delimiters[0]))
    elif re.match(r"\s*1\s", first):
        stories = parse_babi(path, lines)
        exchanges = [Exchange((*s.facts, s.question), " ".join(s.answer), s.supports, s.group) for s in stories]
    elif first:
        formats = f"turns ended by {END_OF_UTTERANCE}, a CSV header with a Context column, or a bAbI story's line 1"
        raise malformed(path, number, f"must be {formats}, but is {excerpt(first)}")
    if not first or not exchanges:
        raise ValueError(f"{path}: no dialogue with two turns or more")
    return exchanges


def _turns(path: Path, number: int, text: str, separator: str) -> tuple[str, ...]:
    parts = (" ".join(part.replace(END_OF_UTTERANCE, " ").split()) for part in text.split(separator))
    turns = tuple(filter(None, parts))
    if len(turns) > MAX_TURNS:
        raise malformed(path, number, f"more than the limit of {MAX_TURNS:,} turns")
    return turns


def _daily_dialog(path: Path, lines: Lines) -> Iterator[Exchange]:
    for group, (number, line) in enumerate(lines):
        if END_OF_UTTERANCE not in line:
            raise malformed(path, number, f"a dialogue is one line of turns ended by {END_OF_UTTERANCE}; this has none")
        turns = _turns(path, number, line, END_OF_UTTERANCE)
        yield from (Exchange(turns[:index], turns[index], (), group) for index in range(1, len(turns)))


def _names(header: Iterable[str]) -> list[str]:
    return [name.strip().lower() for name in header]


def _rows(path: Path, lines: Lines, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with the line that it starts on."""
    numbers: list[int] = []

    def texts() -> Iterator[str]:
        for number, line in lines:
            numbers.append(number)
            yield line.rstrip(" ") + "\n"

    try:
        for row in csv.reader(texts(), delimiter=delimiter, skipinitialspace=True, strict=True):
            if any(cell.strip() for cell in row):
                yield numbers[0], row
            numbers.clear()
    except csv.Error as error:
        raise malformed(path, numbers[0], f"not valid CSV, perhaps from a stray quote: {error}") from None


def _ubuntu(path: Path, lines: Lines, delimiter: str) -> Iterator[Exchange]:
    rows = _rows(path, lines, delimiter)
    number, header = next(rows)
    names, wrong, empty = _names(header), 0, 0
    response_column = next((name for name in ("utterance", "ground truth utterance") if name in names), None)
    if response_column is None or "context" not in names:
        raise malformed(path, number, 'the header needs "Context", and "Utterance" or "Ground Truth Utterance"')
    for group, (number, row) in enumerate(rows):
        if _names(row) == names:
            continue  # files joined by `cat` repeat the header
        if len(row) < len(names) or any(cell.strip() for cell in row[len(names) :]):
            raise malformed(path, number, f"has {len(row)} fields, but the header has {len(names)}")
        cells = dict(zip(names, row, strict=False))
        if not (label := re.fullmatch(r"([01])(?:[.,]0*)?(?:[eE][+-]?0+)?", cells.get("label", "1").strip())):
            raise malformed(path, number, f"the label is {excerpt(cells['label'])}, but must be 0 or 1")
        context, response = (_turns(path, number, cells[name], END_OF_TURN) for name in ("context", response_column))
        if label[1] == "0":
            wrong += 1
        elif context and response:
            yield Exchange(context, " ".join(response), (), group)
        else:
            empty += 1
    if wrong or empty:
        say(f"{path}: skipped {wrong:,} rows labelled 0 and {empty:,} with an empty context or response")
