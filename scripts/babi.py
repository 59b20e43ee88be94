"""Train a DMN on each bAbI task in a folder, and print a table of the test errors.

Seeds are tried in turn until one passes validation. The run with the best validation is the only
one that sees the test file. Finished runs are kept, so the script can be stopped and started again.
"""

import argparse
import shlex
import sys
from pathlib import Path

import torch

from fastmc.cli import main as fastmc
from fastmc.recipes.checkpoint import Checkpoint


def train(data: Path, folder: Path, seed: int, flags: list[str]) -> tuple[tuple[float, float], Checkpoint]:
    command = ["train", "dmn", "--data", str(data), "--out", str(folder), "--seed", str(seed), "--resume", *flags]
    print(f"$ fastmc {shlex.join(command)}", file=sys.stderr)
    if status := fastmc(command):
        raise SystemExit(status)
    saved = Checkpoint(folder)
    scores = saved.progress.history[saved.progress.best_epoch - 1]["valid"]
    return (scores["accuracy"], -scores["loss"]), saved


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to `fastmc train dmn`.", allow_abbrev=False
    )
    parser.add_argument("data", type=Path, help="the folder of qaN_*_train and qaN_*_test files")
    parser.add_argument("out", type=Path, help="the folder for the runs")
    parser.add_argument("--tasks", type=int, nargs="+", default=range(1, 21))
    parser.add_argument("--runs", type=int, default=3, help="the most seeds for a task")
    parser.add_argument("--enough", type=float, default=98, help="the validation accuracy that needs no further seed")
    args, flags = parser.parse_known_args()
    print("| Task | Runs | Epoch | Validation error | Test error |\n| --- | --- | --- | --- | --- |")
    for task in args.tasks:
        data, test = (next(args.data.glob(f"qa{task}_*_{split}.txt*"), None) for split in ("train", "test"))
        if data is None or test is None:
            print(f"| {task} | no data | | | |")
            continue
        runs = []
        for seed in range(args.runs):
            runs.append(train(data, args.out / f"qa{task}-{seed}", seed, flags))
            if runs[-1][0][0] >= args.enough:
                break
        (valid, _), best = max(runs, key=lambda run: run[0])
        recipe = best.recipe(torch.device("cpu"))
        accuracy = recipe.evaluate(recipe.read(test, recipe.settings))["accuracy"]
        print(
            f"| {task} | {len(runs)} | {best.progress.best_epoch} | {100 - valid:.1f} | {100 - accuracy:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
