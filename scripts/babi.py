"""Train a DMN on each bAbI task in a folder, and print a table of the test errors.

The script tries seeds in turn until a run's validation accuracy is high enough. Only the run with the best validation
is scored on the test file. Runs are resumed, so the script can be stopped and started again.

These commands give the manual's figures. DMN+ has no supervision of its gates:

    python scripts/babi.py $DATA/babi/en-10k runs/plus --preset small --runs 1 --tasks 1 {4..16} 18 19 20
    python scripts/babi.py $DATA/babi/en-10k runs/plus --preset small --runs 1 --tasks 2 --init glorot \\
        --hidden-size 64 --gate-gain 1 --learning-rate 0.002 --weight-decay 0.1 --dropout 0.1 --epochs 50 --patience 0
    python scripts/babi.py $DATA/babi/en-10k runs/plus --preset small --runs 1 --tasks 17 \\
        --hidden-size 28 --learning-rate 0.004 --weight-decay 0.15 --dropout 0.02 --epochs 150 --patience 60

    S="--preset small --variant dmn --supervised --hidden-size 32 --batch-size 32 --learning-rate 0.01
       --weight-decay 0.2 --epochs 40 --stop-at 101"
    python scripts/babi.py $DATA/babi/en runs/supervised $S --runs 2 --tasks 1 4 5 6 {9..16} 18 20
    python scripts/babi.py $DATA/babi/en runs/supervised $S --runs 2 --tasks 7 8 --passes 8
    python scripts/babi.py $DATA/babi/en runs/supervised $S --runs 1 --tasks 2 3 17 19

DMN+ misses task 16, as the paper does. Its settings for 2 and 17 were chosen by validation among several. Task 2 needs
`--init glorot`: from the default start, the first pass looks for the place and never learns the hop from the object to
its carrier. Task 17 can stall near 20 per cent error, so check its validation and try another seed. In the 10k set, 741
of task 4's 1,000 test examples also occur in training, as do 203 of task 20's and 152 of task 17's.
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
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="Other flags go to `fastmc train dmn`.",
        allow_abbrev=False,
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
