"""Dividing examples between training and validation, for a run without `--valid`."""

import functools
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

from fastmc.recipes.console import say
from fastmc.recipes.readers.babi import Story
from fastmc.recipes.readers.dialogues import Exchange
from fastmc.recipes.readers.squad import Question

Split = tuple[list[Any], list[Any]]  # the training examples, and the validation examples
_COPY_LETTERS = 100  # Dialogues that agree for this many letters are taken for copies, and not for a coincidence.


def without_repeats(examples: list[Any]) -> Split:
    """Hold out about the last tenth of the examples, of which none repeats a training example.

    An example that repeats an earlier one joins that one's group, so the cut cannot fall between the two.
    """
    examples, letters = by_group(examples), functools.cache(_letters)
    first_groups: dict[int, int] = {}
    groups = [first_groups.setdefault(hash(_content(example, letters)), example.group) for example in examples]
    if len(set(groups)) == 1:
        split = last_tenth(examples)
        say("All of --data repeats its first story, passage or dialogue, so validation only repeats training.")
        return split
    order = sorted(range(len(examples)), key=groups.__getitem__)
    return _cut([examples[index] for index in order], sorted(groups))


def by_group(examples: list[Any]) -> list[Any]:
    """Bring each group together. Only the cloze questions of one URL can lie apart."""
    return sorted(examples, key=lambda example: example.group)


def last_tenth(examples: list[Any]) -> Split:
    """Hold out about the last tenth of the examples as they stand."""
    return _cut(examples, [example.group for example in examples])


def _cut(examples: list[Any], groups: Sequence[int]) -> Split:
    """Cut the list at the change of group that is nearest to nine tenths of its length."""
    cuts = [index for index in range(1, len(groups)) if groups[index] != groups[index - 1]]
    if not cuts:
        raise ValueError("--data has only one story, passage or dialogue: add more, or give --valid")
    cut = min(cuts, key=lambda index: abs(index - 0.9 * len(examples)))
    return examples[:cut], examples[cut:]


def _content(example: Question | Story | Exchange, letters: Callable[[str], str]) -> tuple[str, ...]:
    """Return the texts that an example shares with its repeats."""
    if isinstance(example, Question):
        return (letters(example.passage),)
    if isinstance(example, Story):
        return tuple(map(letters, (*example.facts, example.question)))
    # Copies of a dialogue often differ in an edited turn, or in where a turn ends. So only the end is compared.
    context, text = list(example.context), letters(example.response)
    while context and len(text) < _COPY_LETTERS:
        text = letters(context.pop()) + text
    return (text[-_COPY_LETTERS:],)


def _letters(text: str) -> str:
    """Remove what copies of a text may differ in: case, Unicode form, spaces and punctuation."""
    return re.sub(r"\W+", _without_punctuation, unicodedata.normalize("NFKC", text).casefold())


def _without_punctuation(found: re.Match[str]) -> str:
    # Symbols and combining marks, such as the vowels of Hindi and Thai, are not \w, but they do carry meaning.
    return "".join(character for character in found[0] if unicodedata.category(character)[0] in "MS")
