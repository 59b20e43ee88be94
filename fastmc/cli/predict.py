"""`fastmc predict`."""

import argparse
import importlib
import json
import sys
from pathlib import Path
from typing import Any

from fastmc.cli.evaluate import add_shared_arguments, decoding, load
from fastmc.recipes.bidaf import BiDAFRecipe
from fastmc.recipes.console import printable, say
from fastmc.recipes.dmn import DMNRecipe
from fastmc.recipes.readers.babi import MAX_SENTENCE_CHARACTERS, Story
from fastmc.recipes.readers.cloze import ENTITY
from fastmc.recipes.readers.squad import MAX_PASSAGE_CHARACTERS, Question
from fastmc.recipes.recosa import ReCoSaRecipe
from fastmc.recipes.text import Vocabulary, sentences, words


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared_arguments(parser)
    summary = "a passage or story and then the question, or a dialogue's turns; - reads them as lines of standard input"
    parser.add_argument("texts", nargs="+", metavar="TEXT", help=summary)
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the attention as .png, .svg or .pdf")


def run(args: argparse.Namespace) -> int:
    plots: Any = args.plot and importlib.import_module("fastmc.recipes.plots")
    if plots:
        plots.check_path(args.plot)
    texts, recipe = _texts(args.texts), load(args)
    options = decoding(args, recipe)
    if isinstance(recipe, ReCoSaRecipe):
        _note_unread(texts, recipe.settings.max_turns, "turns", recipe.words)
        reply = recipe.predict(texts, **options)
        _show(args, reply.text, {"response": reply.text, "turns": reply.turns, "relevance": reply.relevance})
        if plots:
            plots.relevance(args.plot, reply)
    elif isinstance(recipe, DMNRecipe):
        story = _story(texts)
        _note_unread([*story.facts, story.question], recipe.settings.max_facts + 1, "sentences", recipe.words)
        reading = recipe.predict(story)
        text = ",".join(reading.answer)
        _show(args, text, {"answer": text, "facts": reading.facts, "gates": reading.gates})
        if plots:
            plots.gates(args.plot, story.question, reading)
    elif isinstance(recipe, BiDAFRecipe):
        answer = recipe.predict(_question(texts, recipe.settings.head))
        _show(args, answer.text, {"answer": answer.text})
        if plots:
            plots.attention(args.plot, texts[-1], answer)
    return 0


def _texts(arguments: list[str]) -> list[str]:
    typed = sys.stdin.read(MAX_PASSAGE_CHARACTERS + 1).lstrip("\ufeff").splitlines(True) if "-" in arguments else []
    texts = [text for argument in arguments for text in (typed if argument == "-" else [argument])]
    if sum(map(len, texts)) > MAX_PASSAGE_CHARACTERS:
        raise ValueError(f"the text is longer than the limit of {MAX_PASSAGE_CHARACTERS:,} characters")
    if not (texts := [text.strip() for text in texts if text.strip()]):
        raise ValueError("the text is empty")
    return texts


def _story(texts: list[str]) -> Story:
    *facts, question = (sentence for text in texts for sentence in sentences(text))
    if not facts:
        raise ValueError('give a story and then a question, such as "Mary went to the garden." "Where is Mary?"')
    if max(map(len, [*facts, question])) > MAX_SENTENCE_CHARACTERS:
        raise ValueError(f"a sentence is longer than the limit of {MAX_SENTENCE_CHARACTERS:,} characters")
    return Story(tuple(facts), question)


def _question(texts: list[str], head: str) -> Question:
    if len(texts) < 2:
        raise ValueError("give a passage and then a question, as two texts")
    passage = " ".join(texts[:-1])
    if head == "cloze" and not any(map(ENTITY.match, words(passage))):
        raise ValueError("a cloze model chooses among @entity0, @entity1 and so on, but the passage has none")
    return Question(passage, texts[-1])


def _note_unread(texts: list[str], limit: int, unit: str, vocabulary: Vocabulary) -> None:
    if len(texts) > limit:
        say(f"This model reads the last {limit} {unit} of the {len(texts)}.")
    if unknown := [*dict.fromkeys(word for text in texts for word in words(text) if word not in vocabulary.index)]:
        say(f"Words that this model does not know: {' '.join(unknown[:20])}")


def _show(args: argparse.Namespace, text: str, details: dict[str, Any]) -> None:
    line, encoding = json.dumps(details) if args.json else printable(text), sys.stdout.encoding or "utf-8"
    print(line.encode(encoding, "backslashreplace").decode(encoding))
