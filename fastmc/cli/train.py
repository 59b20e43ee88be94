"""`fastmc train MODEL` trains a model. Its flags are generated from the fields of the model's settings."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

from fastmc.recipes.catalog import RECIPES
from fastmc.recipes.processes import choose_device
from fastmc.recipes.settings import flag
from fastmc.recipes.start import train

_PRESET_HELP = (
    "the settings to start from: published has the paper's sizes, and any other suits a CPU "
    "(default: published, or small without --data)"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models = parser.add_subparsers(dest="model", required=True)
    for name, kind in RECIPES.items():
        model = models.add_parser(name, help=kind.summary, description=f"Train to {kind.summary}.", allow_abbrev=False)
        add = model.add_argument
        add("--data", type=Path, metavar="FILE", help="the training examples (default: a small generated set)")
        add("--valid", type=Path, metavar="FILE", help="the validation examples (default: a tenth of --data)")
        add(
            "--out",
            type=Path,
            metavar="DIR",
            default=Path("runs", name),
            help="the run's folder (default: %(default)s)",
        )
        add("--resume", action="store_true", help="continue the run in --out from its last checkpoint")
        add("--preset", choices=list(kind.presets), help=_PRESET_HELP)
        add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
        if name == "bidaf":
            add("--glove", type=Path, metavar="FILE", help="a text file of word vectors, which training leaves frozen")
        legend = f"Each flag overrides the preset. The brackets give its value in [{', '.join(kind.presets)}]."
        group = model.add_argument_group("settings", legend)
        for field in dataclasses.fields(kind.presets["published"]):
            values = ", ".join(str(getattr(preset, field.name)) for preset in kind.presets.values())
            group.add_argument(
                flag(field.name), help=f"{field.metadata['help']} [{values}]", **_argparse_options(field)
            )


def _argparse_options(field: dataclasses.Field[Any]) -> dict[str, Any]:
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
