"""`fastmc evaluate` scores a trained run on a data file."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch

from fastmc.recipes.predictor import Predictor
from fastmc.recipes.recipe import Recipe
from fastmc.weights import FORMATS

_MAX_BEAMS = 100


def add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that `evaluate` and `predict` share."""
    parser.add_argument("folder", type=Path, metavar="DIR", help="a folder that `fastmc train` wrote")
    parser.add_argument("--json", action="store_true", help="print the whole result as one JSON object")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    parser.add_argument("--weights", choices=FORMATS, help="freeze the model in this format, and run it on the CPU")
    group = parser.add_argument_group("ReCoSa's decoding", "Without these flags, decoding is greedy.")
    method = group.add_mutually_exclusive_group()
    method.add_argument("--beams", type=int, metavar="N", help="use beam search with this many beams")
    method.add_argument("--temperature", type=float, metavar="X", help="sample at this temperature")
    group.add_argument("--seed", type=int, metavar="N", default=0, help="the seed for sampling (default: %(default)s)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared_arguments(parser)
    parser.add_argument("--data", type=Path, metavar="FILE", required=True, help="the examples to score")


def decoding(args: argparse.Namespace, recipe: Recipe[Any, Any]) -> dict[str, Any]:
    """Check the decoding flags, seed the sampling, and return the flags as options for `ReCoSa.generate`."""
    options = {name: value for name in ("beams", "temperature") if (value := getattr(args, name)) is not None}
    if options and recipe.name != "recosa":
        raise ValueError(f"--{next(iter(options))} is for recosa, but {args.folder} holds a {recipe.name} run")
    if not 1 <= options.get("beams", 1) <= _MAX_BEAMS:
        raise ValueError(f"--beams is {args.beams}, but must be from 1 to {_MAX_BEAMS}")
    torch.manual_seed(args.seed % 2**64)
    return options


def run(args: argparse.Namespace) -> int:
    recipe = Predictor(args.folder, args.device, args.weights).recipe
    options, examples = decoding(args, recipe), recipe.read(args.data, recipe.settings)
    scores = {**recipe.evaluate(examples, **options), "examples": len(examples)}
    if args.json:
        print(json.dumps(scores))
    else:
        for name, value in scores.items():
            print(f"{name:<{max(map(len, scores))}}  {round(value, 3)}")
    return 0
