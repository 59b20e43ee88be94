"""CNN/DailyMail questions: a URL, a passage, a question, an answer and the entities' names, a line each."""

import re
from collections.abc import Iterator
from pathlib import Path

from fastmc.recipes.readers.files import MIB, excerpt, malformed, read_lines
from fastmc.recipes.readers.squad import MAX_PASSAGE_CHARACTERS, Question

MAX_BYTES = 8192 * MIB
ENTITY = re.compile(r"@entity\d+\b")
PLACEHOLDER = "@placeholder"
_NAME = re.compile(r"\s*@entity\d+:")


def read_cloze(path: Path) -> list[Question]:
    """From a folder of .question files, or from one file of any number of questions."""
    files = sorted([*path.glob("*.question"), *path.glob("*.question.gz")]) if path.is_dir() else [path]
    questions = [question for file in files for question in _questions(file)]
    if not questions:
        raise ValueError(f"{path}: no questions; give a .question file or a folder of them")
    groups: dict[str, int] = {}
    return [question._replace(group=groups.setdefault(question.id, len(groups))) for question in questions]


def _questions(path: Path) -> Iterator[Question]:
    fields: list[str] = []
    number = 0
    for number, line in read_lines(path, MAX_BYTES):
        if not fields and _NAME.match(line):
            continue
        fields.append(line.strip())
        if len(line) > MAX_PASSAGE_CHARACTERS:
            raise malformed(path, number, f"longer than the limit of {MAX_PASSAGE_CHARACTERS:,} characters")
        if len(fields) == 3 and PLACEHOLDER not in line:
            raise malformed(
                path, number, f"after a URL and a passage comes a question with {PLACEHOLDER}; this has none"
            )
        if len(fields) == 4:
            url, passage, question, answer = fields
            start = next((found.start() for found in ENTITY.finditer(passage) if found[0] == answer), None)
            if start is None:
                raise malformed(path, number, f"the answer is {excerpt(answer)}, but must be an @entity of the passage")
            yield Question(passage, question, (answer,), start, url)
            fields = []
    if fields:
        raise malformed(path, number, "the file ends before the question's answer")
