"""The reader of CNN/DailyMail cloze questions.

Each has a line for its URL, its passage, its question and its answer, and then lines that name its entities.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

from fastmc.recipes.console import say
from fastmc.recipes.readers.files import MIB, excerpt, malformed, read_lines
from fastmc.recipes.readers.squad import MAX_PASSAGE_CHARACTERS, Question

MAX_BYTES = 8192 * MIB
ENTITY = re.compile(r"@entity\d+\b")
PLACEHOLDER = "@placeholder"
# Between questions, these lines are skipped: an entity's name, or an answer when answers are not being read.
_ENTITY_LINE = re.compile(r"(?i)\s*@entity\d+\s*(?::|$)")


def read_cloze(path: Path, labelled: bool = True) -> list[Question]:
    """Read a folder of .question files, or one file of many questions. The questions of one URL share a group.

    If `labelled` is false, the questions need no answers.
    """
    unusable: list[ValueError] = []
    questions = [question for file in question_files(path) for question in _questions(file, labelled, unusable)]
    if unusable and not questions:
        raise unusable[0]
    if not questions:
        raise ValueError(f"{path}: no questions; give a .question file or a folder of them")
    if unusable:
        say(f"Skipped {len(unusable):,} questions with no usable answer, such as {unusable[0]}")
    groups: dict[str, int] = {}
    return [question._replace(group=groups.setdefault(question.id, len(groups))) for question in questions]


def question_files(path: Path) -> list[Path]:
    """List the question files in a folder. Any other path is itself the file."""
    return sorted([*path.glob("*.question"), *path.glob("*.question.gz")]) if path.is_dir() else [path]


def _questions(path: Path, labelled: bool, unusable: list[ValueError]) -> Iterator[Question]:
    """Yield the questions of one file. If an answer is not in its passage, add an error to `unusable` instead."""
    fields: list[str] = []
    number = 0
    for number, line in read_lines(path, MAX_BYTES):
        if not fields and _ENTITY_LINE.match(line):
            continue
        fields.append(sys.intern(line.strip()))  # Questions repeat their passage, which is then stored once.
        if len(line) > MAX_PASSAGE_CHARACTERS:
            raise malformed(path, number, f"longer than the limit of {MAX_PASSAGE_CHARACTERS:,} characters")
        if len(fields) == 3 and PLACEHOLDER not in line:
            raise malformed(
                path, number, f"after a URL and a passage comes a question with {PLACEHOLDER}; this has none"
            )
        if len(fields) == 3 and not labelled:
            if not ENTITY.search(fields[1]):
                raise malformed(path, number, "the question's passage has no @entity to choose")
            yield Question(fields[1], fields[2], id=fields[0])
            fields = []
        elif len(fields) == 4:
            url, passage, question, answer = *fields[:3], fields[3].lower()
            if not ENTITY.fullmatch(answer):
                raise malformed(path, number, f"the answer is {excerpt(fields[3])}, but must be an @entity")
            start = next((found.start() for found in ENTITY.finditer(passage) if found[0] == answer), None)
            if start is None:
                unusable.append(malformed(path, number, f"the answer is {excerpt(answer)}, which the passage lacks"))
            else:
                yield Question(passage, question, (answer,), start, url)
            fields = []
    if fields:
        raise malformed(path, number, "the file ends before the question" + "'s answer" * labelled)
