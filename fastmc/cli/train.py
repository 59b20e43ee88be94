"""`fastmc train`."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

from fastmc.recipes.catalog import RECIPES
from fastmc.recipes.processes import choose_device
from fastmc.recipes.settings import flag
from fastmc.recipes.start import train


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models = parser.add_subparsers(dest="model", required=True)
    for name, kind in RECIPES.items():
        model = models.add_parser(name, help=kind.summary, description=f"Train to {kind.summary}.", allow_abbrev=False)
        add = model.add_argument
        add("--data", type=Path, metavar="FILE", help="training examples (default: small generated ones)")
        add("--valid", type=Path, metavar="FILE", help="validation examples (default: the last tenth of --data)")
        add("--out", type=Path, metavar="DIR", default=Path("runs", name), help="the run's folder (%(default)s)")
        add("--resume", action="store_true", help="continue the run in --out from its last checkpoint")
        add("--preset", choices=list(kind.presets), help="small suits a CPU (default: published; small with no --data)")
        add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
        if name == "bidaf":
            add("--glove", type=Path, metavar="FILE", help="word vectors as text, kept frozen")
        presets = ", ".join(kind.presets)
        group = model.add_argument_group("settings", f"Each overrides the preset. In brackets: {presets}.")
        for field in dataclasses.fields(kind.presets["published"]):
            values = ", ".join(str(getattr(preset, field.name)) for preset in kind.presets.values())
            group.add_argument(flag(field.name), help=f"{field.metadata['help']} [{values}]", **_parsing(field))


def _parsing(field: dataclasses.Field[Any]) -> dict[str, Any]:
    if field.type is bool:
        return {"action": argparse.BooleanOptionalAction}
    if field.type is str:
        return {"choices": field.metadata["choices"]}
    return {"type": field.type, "metavar": "N" if field.type is int else "X"}


def run(args: argparse.Namespace) -> int:
    kind = RECIPES[args.model]
    given = {field.name: getattr(args, field.name) for field in dataclasses.fields(kind.presets["published"])}
    train(
        kind,
        args.out,
        device=choose_device(args.device),
        preset=args.preset,
        changes={name: value for name, value in given.items() if value is not None},
        data=args.data,
        valid=args.valid,
        glove=getattr(args, "glove", None),
        resume=args.resume,
    )
    return 0
