"""The reader of bAbI files: numbered lines, each a statement or `question TAB answer TAB supporting line numbers`.

Editors may turn the tabs into spaces. Such a line is read if it can have only one meaning, and is refused otherwise.
"""

import re
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fastmc.recipes.readers.files import MIB, excerpt, malformed, read_lines
from fastmc.recipes.readers.prefix import Prefix

MAX_BYTES = 256 * MIB
MAX_STORY_LINES = 2_000
MAX_SENTENCE_CHARACTERS = 2_000
MAX_ANSWER_WORDS = 32
_LINE = re.compile(r"\s*(\d{1,9})\s+(\S.*)", re.DOTALL)
_QUESTION_MARKS = ("?", "\uff1f")
# This matches a question mark that closes no quotation, and then words: perhaps a question and its answer.
_TABLESS_QUESTION = re.compile(r"""(.*[?\uff1f])(?!["')\u201d\u2019\u300d])(?=[^?\uff1f]*\w)([^?\uff1f]*)""")
# This matches a sentence that starts like a question and has no final punctuation.
_UNMARKED_QUESTION = re.compile(r"(?i)(?:who|what|where|which|why|how|is|are|does|did)\s.*\w")
_STATEMENT_ENDS = (".", "!", '"', "\u201d", "\u3002", "\uff01")


class Story(NamedTuple):
    """One question, with the statements before it."""

    facts: Sequence[str]
    question: str
    answer: tuple[str, ...] = ()
    supports: tuple[int, ...] = ()  # indices into facts
    group: int = 0  # shared by the questions on one story


class _Label(NamedTuple):
    """The text that follows a question. Either part may be empty."""

    answer: str
    supports: str


def read_babi(path: Path, labelled: bool = True) -> list[Story]:
    """Read each question with its story. If `labelled` is false, a question needs no answer."""
    return parse_babi(path, read_lines(path, MAX_BYTES), labelled)


def parse_babi(path: Path, lines: Iterable[tuple[int, str]], labelled: bool) -> list[Story]:
    """Parse lines that are already being read. `path` is only for error messages."""
    stories: list[Story] = []
    facts: list[str] = []
    indices: dict[str, int] = {}  # This maps a statement's number in the file to its index in `facts`.
    number = group = 0
    for line, text in lines:
        try:
            number, rest = _numbered(text, number)
            if number == 1:
                facts, indices, group = [], {}, group + 1
            sentence, label = _split_line(rest, indices)
            if label is None:
                indices[str(number)] = len(facts)
                facts.append(sentence)
            elif not facts:
                raise ValueError("the question comes before any statement of its story")
            else:
                answer, supports = _parse_label(*label, indices) if labelled else ((), ())
                stories.append(Story(Prefix(facts, len(facts)), sentence, answer, supports, group))
        except ValueError as error:
            raise malformed(path, line, str(error)) from None
    if not stories:
        raise ValueError(f"{path}: no questions; a bAbI question is `NUMBER question TAB answer TAB supports`")
    return stories


def _numbered(text: str, previous: int) -> tuple[int, str]:
    """Split a line into its number and the rest, and check that the number is 1 or follows `previous`."""
    if not (found := _LINE.fullmatch(text)):
        raise ValueError(f"a bAbI line is a number and a sentence, but this is {excerpt(text)}")
    number, rest = int(found[1]), found[2]
    if number not in (1, previous + 1):
        raise ValueError(f"numbered {number}, but must be 1 to start a story" + f", or {previous + 1}" * (previous > 0))
    if number > MAX_STORY_LINES:
        raise ValueError(f"the story is longer than the limit of {MAX_STORY_LINES:,} lines")
    if len(rest.rstrip()) > MAX_SENTENCE_CHARACTERS:
        raise ValueError(f"longer than the limit of {MAX_SENTENCE_CHARACTERS:,} characters for a bAbI line")
    return number, rest


def _split_line(text: str, fact_numbers: Container[str]) -> tuple[str, _Label | None]:
    """Return a line's sentence, and its label if it is a question. Raise if the line could be read in two ways."""
    sentence, _, label = text.partition("\t")
    sentence = sentence.strip()
    if all(map(str.isdecimal, label.split())) and (tabless := _TABLESS_QUESTION.fullmatch(sentence)):
        answer, supports = _split_trailing_numbers(f"{tabless[2]} {label}")
        if supports or not answer.endswith(_STATEMENT_ENDS):
            return tabless[1], _Label(answer, " ".join(supports))
        if _UNMARKED_QUESTION.fullmatch(tabless[1][:-1].rstrip()) or (answer.endswith(".") and " " not in answer):
            raise ValueError(f"{excerpt(answer)} may be an answer or a statement: put a tab before an answer")
    if not label.strip():
        if _UNMARKED_QUESTION.fullmatch(sentence):
            raise ValueError("this seems to be a question, but it has no question mark and no tab before an answer")
        return sentence, _Label("", "") if sentence.endswith(_QUESTION_MARKS) else None
    answer, second_tab, numbers = label.partition("\t")
    if not second_tab and any(number in fact_numbers for number in _split_trailing_numbers(answer)[1]):
        raise ValueError(f"{excerpt(answer)} may end in supporting facts: put a tab where the answer ends")
    if not numbers.strip() and answer.rstrip().endswith(".") and not sentence.endswith(_QUESTION_MARKS):
        raise ValueError("this seems to be a statement with a tab in it, but a tab comes only after a question")
    return sentence, _Label(answer.strip(), numbers)


def _split_trailing_numbers(text: str) -> tuple[str, list[str]]:
    """Split a text into an answer of at least one word, and the numbers that follow it."""
    words = text.split()
    end = len(words)
    while end > 1 and words[end - 1].isdecimal() and not words[end - 2].endswith(","):
        end -= 1
    return " ".join(words[:end]), words[end:]


def _parse_label(answer: str, supports: str, indices: Mapping[str, int]) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """Return the answer's words, and the indices of its supporting facts."""
    if not answer and not supports:
        raise ValueError("the question has no answer: add a tab and the answer")
    words = tuple(word.strip() for word in re.split("[,\uff0c]", answer))
    if not all(words) or len(words) > MAX_ANSWER_WORDS:
        raise ValueError(f"the answer is {excerpt(answer)}, but must be 1 to {MAX_ANSWER_WORDS} words, with commas")
    numbers = [str(int(word)) if word.isdecimal() else word for word in supports.split()]
    if wrong := [number for number in numbers if number not in indices]:
        raise ValueError(f"the supporting fact {excerpt(wrong[0])} is not the number of an earlier statement")
    return words, tuple(indices[number] for number in numbers)
