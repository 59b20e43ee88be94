"""SQuAD JSON, version 1.1 or 2.0."""

import re
from pathlib import Path
from typing import NamedTuple

from fastmc.recipes.console import say
from fastmc.recipes.readers.files import excerpt
from fastmc.recipes.readers.json_file import Node, read_json

MAX_PASSAGE_CHARACTERS = 50_000
MAX_QUESTION_CHARACTERS = 50_000  # SQuAD's training set has one of over 25,000, nearly all spaces


class Question(NamedTuple):
    passage: str
    question: str
    answers: tuple[str, ...] = ()
    start: int = 0  # of the first answer, in characters
    id: str = ""
    group: int = 0  # shared by the questions on one passage


def read_squad(path: Path) -> list[Question]:
    questions, unanswerable, moved = [], 0, 0
    paragraphs = (entry for article in read_json(path)["data"].items() for entry in article["paragraphs"].items())
    for group, paragraph in enumerate(paragraphs):
        passage = _text(paragraph["context"], MAX_PASSAGE_CHARACTERS)
        for entry in paragraph["qas"].items():
            if entry.expect(dict).get("is_impossible") is True or not (answers := entry["answers"].items()):
                unanswerable += 1
                continue
            texts = tuple(_text(answer["text"], MAX_PASSAGE_CHARACTERS) for answer in answers)
            stated = _whole_number(answers[0]["answer_start"])
            start = _start(passage, answers[0]["text"], stated)
            moved += start != stated
            question = _text(entry["question"], MAX_QUESTION_CHARACTERS)
            questions.append(Question(passage, question, texts, start, str(entry.value.get("id", "")), group))
    if unanswerable:
        say(f"{path}: skipped {unanswerable:,} unanswerable questions")
    if moved:
        say(f"{path}: {moved:,} answers were not at their answer_start, so the nearest occurrence was used")
    if not questions:
        raise ValueError(f"{path}: no answerable questions")
    return questions


def _text(node: Node, limit: int) -> str:
    text = node.expect(str)
    if not text.strip():
        raise node.error("is empty")
    if len(text) > limit:
        raise node.error(f"is longer than the limit of {limit:,} characters")
    return text


def _whole_number(node: Node) -> int:
    """Tables that were exported as JSON write 5 as 5.0 or "5"."""
    found = re.fullmatch(r"(\d{1,9})(?:\.0+)?", str(node.value))
    return int(found[1]) if found else node.expect(int)


def _start(passage: str, answer: Node, start: int) -> int:
    text = answer.expect(str)
    if 0 <= start < len(passage) and passage.startswith(text, start):
        return start
    places = [found.start() for found in re.finditer(re.escape(text), passage)]
    if not places:
        raise answer.error(f"is {excerpt(text)}, which is not in the context")
    return min(places, key=lambda place: abs(place - start))
