"""bAbI: numbered lines, each a statement or `question TAB answer TAB supporting line numbers`."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from fastmc.recipes.readers.files import MIB, excerpt, malformed, read_lines

MAX_BYTES = 256 * MIB
MAX_STORY_LINES = 2_000
MAX_SENTENCE_CHARACTERS = 2_000
MAX_ANSWER_WORDS = 32
_LINE = re.compile(r"\s*(\d{1,9})\s+(\S.*)", re.DOTALL)
_TABLESS_QUESTION = re.compile(r"(.*[?\uff1f])\s+([^\s?]+)((?:\s+\d+)*)")  # an editor has turned the tabs into spaces


class Story(NamedTuple):
    """One question, with the statements before it."""

    facts: tuple[str, ...]
    question: str
    answer: tuple[str, ...] = ()
    supports: tuple[int, ...] = ()  # indices into facts
    group: int = 0  # shared by the questions on one story


def read_babi(path: Path) -> list[Story]:
    return parse_babi(path, read_lines(path, MAX_BYTES))


def parse_babi(path: Path, lines: Iterable[tuple[int, str]]) -> list[Story]:
    stories: list[Story] = []
    facts: dict[int, str] = {}
    previous = group = 0
    for line, text in lines:
        try:
            number, fields = _split(text, previous)
            if number == 1:
                facts, group = {}, group + 1
            if len(fields) == 1:
                facts[number] = fields[0]
            else:
                stories.append(_question(fields, facts, group))
        except ValueError as error:
            raise malformed(path, line, str(error)) from None
        previous = number
    if not stories:
        raise ValueError(f"{path}: no questions; a bAbI question is `NUMBER question TAB answer TAB supports`")
    return stories


def _split(text: str, previous: int) -> tuple[int, list[str]]:
    if not (found := _LINE.fullmatch(text.rstrip())):
        raise ValueError(f"a bAbI line is a number and a sentence, but this is {excerpt(text)}")
    number, rest = int(found[1]), found[2]
    if number not in (1, previous + 1):
        raise ValueError(f"numbered {number}, but must be 1 to start a story" + f", or {previous + 1}" * (previous > 0))
    if number > MAX_STORY_LINES:
        raise ValueError(f"the story is longer than the limit of {MAX_STORY_LINES:,} lines")
    if len(rest) > MAX_SENTENCE_CHARACTERS:
        raise ValueError(f"longer than the limit of {MAX_SENTENCE_CHARACTERS:,} characters for a bAbI line")
    if "\t" in rest:
        return number, [field.strip() for field in rest.split("\t", 2)]
    if rest.endswith(("?", "\uff1f")):
        raise ValueError("the question has no answer: add a tab and the answer")
    tabless = _TABLESS_QUESTION.fullmatch(rest)
    return number, list(tabless.groups()) if tabless and (tabless[3] or tabless[2][-1].isalnum()) else [rest]


def _question(fields: list[str], facts: dict[int, str], group: int) -> Story:
    answer = tuple(word.strip() for word in re.split("[,\uff0c]", fields[1]))
    if not all(answer) or len(answer) > MAX_ANSWER_WORDS:
        raise ValueError(f"the answer is {excerpt(fields[1])}, but must be 1 to {MAX_ANSWER_WORDS} words, with commas")
    if not facts:
        raise ValueError("the question comes before any statement of its story")
    supports, numbers = [], list(facts)
    for word in "".join(fields[2:]).split():
        if not word.isdecimal() or int(word) not in facts:
            raise ValueError(f"the supporting fact {excerpt(word)} is not the number of an earlier statement")
        supports.append(numbers.index(int(word)))
    return Story(tuple(facts.values()), fields[0], answer, tuple(supports), group)
