"""The reader of SQuAD 1.1 and 2.0, as nested articles and paragraphs or as Hugging Face's flat rows."""

import itertools
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fastmc.recipes.console import say
from fastmc.recipes.readers.files import excerpt
from fastmc.recipes.readers.json_file import Node, read_json_values

MAX_PASSAGE_CHARACTERS = 50_000
MAX_QUESTION_CHARACTERS = 50_000  # One question in SQuAD's training set has over 25,000, nearly all spaces.


class Question(NamedTuple):
    passage: str
    question: str
    answers: tuple[str, ...] = ()
    start: int = 0  # the character offset of the first answer in the passage
    id: Any = ""
    group: int = 0  # shared by the questions on one passage


def read_squad(path: Path, labelled: bool = True) -> list[Question]:
    """Read the questions that have a usable answer, grouped by passage.

    If `labelled` is false, read all the questions, in the file's order.
    """
    questions, unanswerable, mended, unusable = [], 0, 0, 0
    first_unusable: ValueError | None = None
    for entry, passage, group in _entries(path):
        answers, name = _answers(entry.expect(dict)), entry.value.get("id", "")
        if not labelled:
            questions.append(Question(passage, _text(entry["question"], MAX_QUESTION_CHARACTERS), id=name))
        elif not answers:
            unanswerable += 1
        elif found := _first_in_passage(passage, answers):
            texts, start = found
            mended += (texts[0], start) not in answers
            question = _text(entry["question"], MAX_QUESTION_CHARACTERS)
            questions.append(Question(passage, question, texts, start, str(name), group))
        else:
            unusable += 1
            cause = f"text is {excerpt(answers[0][0])}, which is not in the context"
            first_unusable = first_unusable or entry["answers"].error(cause)
    if not questions:
        raise first_unusable or ValueError(f"{path}: no questions" + ' with "answers"' * labelled)
    if unanswerable:
        say(f"{path}: skipped {unanswerable:,} unanswerable questions")
    if unusable:
        say(f"Skipped {unusable:,} questions with no usable answer, such as {first_unusable}")
    if mended:
        say(f"{path}: {mended:,} answers were not at their answer_start as written, so the nearest match was used")
    return sorted(questions, key=lambda question: question.group) if labelled else questions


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


def _first_in_passage(passage: str, answers: list[tuple[str, int | None]]) -> tuple[tuple[str, ...], int] | None:
    """Find the first answer that is in the passage. Return all the answers with that one first, and its offset."""
    for index, (text, stated) in enumerate(answers):
        if found := _locate(passage, text, stated or 0):
            start, spelling = found
            others = (other for other, _ in answers[:index] + answers[index + 1 :] if other.strip())
            return (spelling, *others), start
    return None


def _answers(entry: dict[str, Any]) -> list[tuple[str, int | None]]:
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


def _locate(passage: str, text: str, start: int) -> tuple[int, str] | None:
    """Find the occurrence of an answer nearest to `start`, and return its offset and the passage's spelling of it.

    That spelling may differ from `text` in case, spaces or Unicode form.
    """
    if not text.strip() or len(text) > MAX_PASSAGE_CHARACTERS:
        return None
    if passage.startswith(text, start):
        return start, text
    forms = dict.fromkeys([text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)])
    loose = re.compile("|".join(r"\s+".join(map(re.escape, form.split())) for form in forms), re.IGNORECASE)
    here = loose.match(passage, start)
    places = [here] if here else [*re.finditer(re.escape(text), passage)] or [*loose.finditer(passage)]
    nearest = min(places, key=lambda place: abs(place.start() - start), default=None)
    return (nearest.start(), nearest[0]) if nearest else None
