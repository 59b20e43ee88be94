"""The reader of SQuAD 1.1 and 2.0, as nested articles and paragraphs or as Hugging Face's flat rows."""

import itertools
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from fastmc.recipes.console import say
from fastmc.recipes.readers import offsets
from fastmc.recipes.readers.files import excerpt
from fastmc.recipes.readers.json_file import Node, read_json_values
from fastmc.recipes.settings import REVISION

MAX_PASSAGE_CHARACTERS = 50_000
MAX_QUESTION_CHARACTERS = 50_000  # One question in SQuAD's training set has over 25,000, nearly all spaces.
_Answer = tuple[str, int | None]  # an answer's text, and its stated offset
_Locator = Callable[[str, str, int | None], tuple[int, str] | None]


class Question(NamedTuple):
    passage: str
    question: str
    answers: tuple[str, ...] = ()
    start: int = 0  # the character offset of the first answer in the passage
    id: Any = ""
    group: int = 0  # shared by the questions on one passage


def read_squad(path: Path, labelled: bool = True, revision: int = REVISION) -> list[Question]:
    """Read the questions that have a usable answer, grouped by passage.

    If `labelled` is false, read all the questions, in the file's order.
    """
    if not labelled:
        return _questions_to_predict(path)
    entries = [(entry, passage, group, _answers(entry.expect(dict))) for entry, passage, group in _entries(path)]
    units = offsets.likeliest_units(
        (passage, text, start) for _, passage, _, answers in entries for text, start in answers[:1] if start is not None
    )
    locate = partial(offsets.locate, units=units) if revision > 1 else offsets.locate_nearest
    questions, unanswerable, mended, unusable = [], 0, 0, 0
    first_unusable: ValueError | None = None
    for entry, passage, group, answers in entries:
        if not answers:
            unanswerable += 1
        elif found := _first_in_passage(passage, answers, locate):
            texts, start = found
            mended += (texts[0], start) not in answers
            question = _text(entry["question"], MAX_QUESTION_CHARACTERS)
            questions.append(Question(passage, question, texts, start, str(entry.value.get("id", "")), group))
        else:
            unusable += 1
            cause = f"text is {excerpt(answers[0][0])}, which is not in the context"
            first_unusable = first_unusable or entry["answers"].error(cause)
    if not questions:
        raise first_unusable or ValueError(f'{path}: no questions with "answers"')
    if unanswerable:
        say(f"{path}: skipped {unanswerable:,} unanswerable questions")
    if unusable:
        say(f"Skipped {unusable:,} questions with no usable answer, such as {first_unusable}")
    if mended:
        say(f"{path}: {mended:,} answers were not at their answer_start as written, so the best match was used")
    return sorted(questions, key=lambda question: question.group)


def _questions_to_predict(path: Path) -> list[Question]:
    questions = [
        Question(passage, _text(entry["question"], MAX_QUESTION_CHARACTERS), id=entry.value.get("id", ""))
        for entry, passage, _ in _entries(path)
    ]
    if not questions:
        raise ValueError(f"{path}: no questions")
    return questions


def _entries(path: Path) -> Iterator[tuple[Node, str, int]]:
    """Yield each question's JSON object, with its passage and that passage's group number."""
    passages: dict[str, tuple[str, int]] = {}  # Flat rows repeat their passage, which is stored only once.
    numbers = itertools.count()
    for paragraph in (paragraph for value in read_json_values(path) for paragraph in _paragraphs(value)):
        passage, is_row = _text(paragraph["context"], MAX_PASSAGE_CHARACTERS), "qas" not in paragraph.value
        if not is_row or passage not in passages:
            passages[passage] = passage, next(numbers)
        yield from ((entry, *passages[passage]) for entry in ([paragraph] if is_row else paragraph["qas"].items()))


def _paragraphs(node: Node) -> Iterator[Node]:
    """Yield each paragraph or flat row. A file may start at any level of SQuAD's nesting."""
    if isinstance(node.value, list):
        for item in node.items():
            yield from _paragraphs(item)
    elif node.expect(dict).keys() & {"context", "question", "qas"}:
        yield node
    elif key := next((key for key in ("data", "paragraphs") if key in node.value), None):
        yield from _paragraphs(node[key])
    else:
        raise node.error('has no "paragraphs", "data" or "context"')


def _text(node: Node, limit: int) -> str:
    text = node.expect(str)
    if not text.strip():
        raise node.error("is empty")
    if len(text) > limit:
        raise node.error(f"is longer than the limit of {limit:,} characters")
    return text


def _first_in_passage(passage: str, answers: list[_Answer], locate: _Locator) -> tuple[tuple[str, ...], int] | None:
    """Find the first answer that is in the passage. Return all the answers with that one first, and its offset."""
    for index, (text, stated) in enumerate(answers):
        if text.strip() and len(text) <= MAX_PASSAGE_CHARACTERS and (found := locate(passage, text, stated)):
            start, spelling = found
            others = (other for other, _ in answers[:index] + answers[index + 1 :] if other.strip())
            return (spelling, *others), start
    return None


def _answers(entry: dict[str, Any]) -> list[_Answer]:
    """Return each answer's text and offset, from either a list of objects or an object of lists."""
    answers = []
    for answer in [] if entry.get("is_impossible") is True else _as_list(entry.get("answers")):
        fields = answer if isinstance(answer, dict) else {"text": answer}
        for text, start in itertools.zip_longest(_as_list(fields.get("text")), _as_list(fields.get("answer_start"))):
            number = re.fullmatch(r"(\d{1,9})(?:\.0+)?", str(start))  # Exported tables write 5 as 5.0 or "5".
            answers.append(("" if text is None else str(text), int(number[1]) if number else None))
    return answers


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
