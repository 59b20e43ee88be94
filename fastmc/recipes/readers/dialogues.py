"""The reader of dialogues. The first lines decide whether a file is DailyDialog, Ubuntu CSV or bAbI."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fastmc.recipes.console import say
from fastmc.recipes.readers.babi import parse_babi
from fastmc.recipes.readers.files import MIB, excerpt, malformed, read_lines
from fastmc.recipes.readers.prefix import Prefix
from fastmc.recipes.settings import REVISION
from fastmc.recipes.text import fold

MAX_BYTES = 2048 * MIB
MAX_TURNS = 1_000
_HEADER_LINES = 10  # A spreadsheet may put a title, or a hint such as "sep=;", above its header.
END_OF_UTTERANCE, END_OF_TURN = "__eou__", "__eot__"
_CONVERT = f"convert it to CSV with the header Context,Utterance,Label, and {END_OF_TURN} after each turn"
Lines = Iterable[tuple[int, str]]
# This recognises a row of an Ubuntu CSV file without a header, which would otherwise pass for a DailyDialog line.
_TABLE_ROW = re.compile(
    rf"""{END_OF_TURN} | {END_OF_UTTERANCE} (?:
        [,;]                            # a separator straight after the mark,
        | \s*" \s* (?:[,;\t]|$)         # a cell's closing quote,
        | [^\S\t]* [,;\t] [\s,;.01]* $  # or a last cell that is a label or empty
    )""",
    re.VERBOSE,
)
# Version 1.0 of the Ubuntu corpus ends a turn with __EOS__ in its training file, and with </s> in the others.
_VERSION_1_MARK = re.compile(r"(?i)__eos__|(?<!\S)</s>(?!\S)")
# Its other forms have tabs and no header: a label, the turns and the response; or a log of time, speakers and text.
_VERSION_1_ROW = re.compile(r"(?:[01]|\d{4}-\d\d-\d\dT\S+)\t\s*\S[^\t]*\t\s*\S")


class Exchange(NamedTuple):
    """One response, with the turns before it."""

    context: Sequence[str]
    response: str = ""
    relevant: tuple[int, ...] = ()  # indices into context, where the file gives them
    group: int = 0  # shared by the responses of one dialogue
    id: str = ""


def read_dialogues(path: Path, labelled: bool = True, revision: int = REVISION) -> list[Exchange]:
    """Read each response with its context. If `labelled` is false, each dialogue, row or question is one context."""
    rest = read_lines(path, MAX_BYTES)
    head = list(itertools.islice(rest, _HEADER_LINES))
    number, first = head[0] if head else (1, "")
    lines = itertools.chain(head, rest)
    if revision > 1 and _VERSION_1_ROW.match(first):
        raise malformed(path, number, f"seems to be the Ubuntu corpus in tab-separated form: {_CONVERT}")
    if END_OF_UTTERANCE in first:
        exchanges = list(_daily_dialog(path, lines, labelled))
    elif re.match(r"\s*1\s", first):
        exchanges = [
            Exchange(Prefix(facts, len(facts), question), " ".join(answer), supports, group)
            for facts, question, answer, supports, group in parse_babi(path, lines, labelled)
        ]
    elif header := _find_header(head):
        skipped, delimiter = header
        if skipped:
            say(f"{path}: skipped what comes before the header on line {head[skipped][0]}")
        exchanges = list(_ubuntu(path, itertools.islice(lines, skipped, None), delimiter, labelled, revision))
    elif any(_VERSION_1_MARK.search(line) for _, line in head):
        cause = "seems to be Ubuntu 1.0, with __EOS__ or </s> between turns: add the header Context,Utterance,Label"
        raise malformed(path, number, cause)
    elif first:
        formats = f"turns ended by {END_OF_UTTERANCE}, a CSV header with a Context column, or a bAbI story's line 1"
        raise malformed(path, number, f"must be {formats}, but is {excerpt(first)}")
    if not first or not exchanges:
        raise ValueError(f"{path}: no dialogue" + " with two turns or more" * labelled)
    return exchanges


def _turns(path: Path, number: int, text: str, separator: str) -> tuple[str, ...]:
    parts = (" ".join(part.replace(END_OF_UTTERANCE, " ").split()) for part in text.split(separator))
    turns = tuple(filter(None, parts))
    if len(turns) > MAX_TURNS:
        raise malformed(path, number, f"more than the limit of {MAX_TURNS:,} turns")
    return turns


def _daily_dialog(path: Path, lines: Lines, labelled: bool) -> Iterator[Exchange]:
    for group, (number, line) in enumerate(lines):
        if END_OF_UTTERANCE not in line:
            raise malformed(path, number, f"a dialogue is one line of turns ended by {END_OF_UTTERANCE}; this has none")
        if _TABLE_ROW.search(line.rstrip()):
            cause = "seems to be a row of an Ubuntu CSV file, which needs a header such as Context,Utterance,Label"
            raise malformed(path, number, cause)
        turns = _turns(path, number, line, END_OF_UTTERANCE)
        if labelled:
            yield from (Exchange(Prefix(turns, index), turns[index], (), group) for index in range(1, len(turns)))
        else:
            yield _unanswered(path, number, turns)


def _unanswered(path: Path, number: int, turns: tuple[str, ...], name: str = "") -> Exchange:
    if not turns:  # Skipping the line would misalign all the later predictions with the input.
        raise malformed(path, number, "has no turn to respond to")
    return Exchange(turns, id=name)


def _column_names(header: Iterable[str]) -> list[str]:
    return [name.strip().lower() for name in header]


def _find_header(lines: Lines) -> tuple[int, str] | None:
    """Return the index and the delimiter of the first line that has a Context column, if there is one."""
    for (index, (_, line)), delimiter in itertools.product(enumerate(lines), ",;\t"):
        if "context" in _column_names(line.replace('"', "").split(delimiter)):
            return index, delimiter
    return None


def _csv_rows(path: Path, lines: Lines, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each row that is not empty, with the number of the line that it starts on."""
    numbers: list[int] = []  # the lines of the current row, since a quoted cell may span several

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


def _ubuntu(path: Path, lines: Lines, delimiter: str, labelled: bool, revision: int) -> Iterator[Exchange]:
    rows = _csv_rows(path, lines, delimiter)
    number, header = next(rows)
    names, negative, empty = _column_names(header), 0, 0
    response_column = next((name for name in ("utterance", "ground truth utterance") if name in names), "")
    if "context" not in names or (labelled and not response_column):
        raise malformed(path, number, 'the header needs "Context", and "Utterance" or "Ground Truth Utterance"')
    # Labels under another name would let the wrong responses pass for true ones.
    if labelled and response_column == "utterance" and "label" not in names and len(set(names) - {"", "id"}) > 2:
        say(f"{path}: no column is named Label, so every row counts as a true response. If one has labels, rename it.")
    for group, (number, row) in enumerate(rows):
        if _column_names(row) == names:
            continue  # Files joined by `cat` repeat the header.
        if len(row) < len(names) or any(cell.strip() for cell in row[len(names) :]):
            raise malformed(path, number, f"has {len(row)} fields, but the header has {len(names)}")
        cells = dict(zip(names, row, strict=False))
        if revision > 1 and END_OF_TURN not in cells["context"]:  # Beside __eot__, version 1.0's marks are just text.
            for name in {"context", response_column} & cells.keys():
                cells[name] = _VERSION_1_MARK.sub(END_OF_TURN, cells[name])
        if not labelled:
            yield _unanswered(path, number, _turns(path, number, cells["context"], END_OF_TURN), cells.get("id", ""))
            continue
        # Spreadsheets write the label 1 as 1.0, 1,0 or 1.00E+00.
        if not (label := re.fullmatch(r"([01])(?:[.,]0*)?(?:[eE][+-]?0+)?", fold(cells.get("label", "1")))):
            raise malformed(path, number, f"the label is {excerpt(cells['label'])}, but must be 0 or 1")
        context, response = (_turns(path, number, cells[name], END_OF_TURN) for name in ("context", response_column))
        if label[1] == "0":
            negative += 1
        elif context and response:
            yield Exchange(context, " ".join(response), (), group)
        else:
            empty += 1
    if negative or empty:
        say(f"{path}: skipped {negative:,} rows labelled 0 and {empty:,} with an empty context or response")
