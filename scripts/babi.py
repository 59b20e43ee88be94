"""Train a DMN on each bAbI task in a folder, and print a table of the test errors.

The script tries seeds in turn until a run's validation accuracy is high enough. Only the run with the best validation
is scored on the test file. Runs are resumed, so the script can be stopped and started again.
"""

import argparse
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

import torch

from fastmc.cli import main as fastmc
from fastmc.recipes.checkpoint import Checkpoint


class Run(NamedTuple):
    """A finished run, with the scores of its best validation."""

    accuracy: float
    loss: float
    checkpoint: Checkpoint


def train(data: Path, folder: Path, seed: int, flags: list[str]) -> Run:
    command = ["train", "dmn", "--data", str(data), "--out", str(folder), "--seed", str(seed), "--resume", *flags]
    print(f"$ fastmc {shlex.join(command)}", file=sys.stderr)
    if status := fastmc(command):
        raise SystemExit(status)
    saved = Checkpoint(folder)
    scores = saved.progress.history[saved.progress.best_epoch - 1]["valid"]
    return Run(scores["accuracy"], scores["loss"], saved)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to `fastmc train dmn`.", allow_abbrev=False
    )
    parser.add_argument("data", type=Path, help="the folder of qaN_*_train and qaN_*_test files")
    parser.add_argument("out", type=Path, help="the folder for the runs")
    parser.add_argument("--tasks", type=int, nargs="+", default=range(1, 21), help="the tasks' numbers (default: all)")
    parser.add_argument("--runs", type=int, default=3, help="the maximum number of seeds to try for a task")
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
            if runs[-1].accuracy >= args.enough:
                break
        valid, _, best = max(runs, key=lambda run: (run.accuracy, -run.loss))
        recipe = best.recipe(torch.device("cpu"))
        accuracy = recipe.evaluate(recipe.read(test, recipe.settings))["accuracy"]
        print(
            f"| {task} | {len(runs)} | {best.progress.best_epoch} | {100 - valid:.1f} | {100 - accuracy:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
