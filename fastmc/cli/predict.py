"""`fastmc predict` runs a trained model on texts from the command line, or on every example in a file."""

import argparse
import importlib
import json
import os
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from fastmc.cli.evaluate import add_shared_arguments, decoding
from fastmc.recipes.checkpoint import is_run_file
from fastmc.recipes.console import printable, say
from fastmc.recipes.output import replacing
from fastmc.recipes.predictor import Predictor, parse_texts, predictions, with_id
from fastmc.recipes.readers.cloze import question_files
from fastmc.recipes.readers.squad import MAX_PASSAGE_CHARACTERS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared_arguments(parser)
    summary = "a passage or story and then the question, or a dialogue's turns; give - to read lines of standard input"
    # With nargs="*", argparse would refuse texts that follow a flag.
    parser.add_argument("texts", nargs="+", metavar="TEXT", help=summary).required = False
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the attention in a .png, .svg or .pdf file")
    parser.add_argument(
        "--data", type=Path, metavar="FILE", help="a file of examples instead of TEXT; it needs no answers"
    )
    parser.add_argument("--out", type=Path, metavar="FILE", help="write JSON Lines here (default: standard output)")


def run(args: argparse.Namespace) -> int:
    if bool(args.texts) == bool(args.data):
        raise ValueError("give either texts or --data FILE")
    if args.data and args.plot:
        raise ValueError("--plot draws one example: give it as texts, not as --data")
    if args.out and args.plot and os.path.realpath(args.out) == os.path.realpath(args.plot):
        raise ValueError(f"--plot would replace --out {args.out}: choose another file")
    for flag, path in (("--out", args.out), ("--plot", args.plot)):
        if path:
            _check_output(flag, path, args.folder, args.data)
    # matplotlib is optional. Importing it now reports its absence before any work is done.
    plots: Any = args.plot and importlib.import_module("fastmc.recipes.plots")
    if plots:
        plots.check_path(args.plot)
    recipe = Predictor(args.folder, args.device, args.weights).recipe
    options = decoding(args, recipe)
    if args.data:
        examples = recipe.read(args.data, recipe.settings, labelled=False)
    else:
        examples = [parse_texts(recipe, _texts(args.texts))]
        for note in recipe.unread(examples[0]):
            say(note)
    with replacing(args.out) if args.out else nullcontext() as stream:
        for example, result in zip(examples, predictions(recipe, examples, **options), strict=True):
            line = json.dumps(with_id(getattr(example, "id", None), result))
            if stream:
                stream.write(f"{line}\n".encode())
            elif args.json or args.data:
                print(line)
            else:
                _show(result["answer" if "answer" in result else "response"])
    if plots:
        plots.draw(args.plot, recipe, example, result)
    return 0


def _check_output(flag: str, path: Path, folder: Path, data: Path | None) -> None:
    """Refuse an output that would replace an input, a part of any run or a read-only file, even through a link."""
    if data and path.is_file() and any(map(path.samefile, question_files(data))):
        raise ValueError(f"{flag} would replace --data {path}: choose another file")
    target = Path(os.path.realpath(path))
    own_files = (Path(os.path.realpath(file)) for file in folder.glob("*") if is_run_file(file))  # These may be links.
    if is_run_file(path) or is_run_file(target) or target in own_files:
        raise ValueError(f"{flag} {path} is one of a run's own files: choose another file")
    if path.is_file() and not os.access(path, os.W_OK):
        raise ValueError(f"{flag} {path} is read-only: choose another file")


def _texts(arguments: list[str]) -> list[str]:
    """Replace the argument "-" with the lines of standard input."""
    typed = sys.stdin.read(MAX_PASSAGE_CHARACTERS + 1) if "-" in arguments else ""
    if len(typed) > MAX_PASSAGE_CHARACTERS:
        raise ValueError(f"standard input is longer than the limit of {MAX_PASSAGE_CHARACTERS:,} characters")
    lines = [line for line in typed.lstrip("\ufeff").splitlines() if line.strip()]
    return [text for argument in arguments for text in (lines if argument == "-" else [argument])]


def _show(text: str) -> None:
    """Print a text, with escapes for the characters that the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding))
