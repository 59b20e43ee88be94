"""Setting up a new or resumed training run from the arguments of `fastmc train`."""

import dataclasses
import hashlib
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from fastmc.recipes import checkpoint, split
from fastmc.recipes.checkpoint import Checkpoint
from fastmc.recipes.console import say
from fastmc.recipes.processes import process_group
from fastmc.recipes.recipe import Recipe
from fastmc.recipes.settings import REVISION, flag
from fastmc.recipes.training import Learner, Run

_MAY_CHANGE = ("epochs", "patience", "stop_at")  # the only settings that may differ when a run is resumed


def train(
    kind: type[Recipe[Any, Any]],
    folder: Path,
    *,
    device: torch.device,
    preset: str | None,
    changes: Mapping[str, Any],
    data: Path | None,
    valid: Path | None,
    glove: Path | None,
    resume: bool,
) -> None:
    """Train a recipe of class `kind` in `folder`. `changes` holds the settings that override the preset."""
    with process_group(device) as processes, checkpoint.claim(folder, resume) if processes.rank == 0 else nullcontext():
        saved = Checkpoint(folder) if resume and (folder / checkpoint.INDEX).exists() else None
        step = saved.progress.step if saved else -1
        if processes.total([step])[0] != step * processes.size:
            raise ValueError(f"the processes see different checkpoints: to resume, all must share {folder}")
        if saved:
            settings = saved.settings = _resumed_settings(saved, kind, preset, changes)
        else:
            settings = dataclasses.replace(kind.presets[preset or ("published" if data else "small")], **changes)
        if data is None:
            say("No --data: training on small generated examples. The scores say nothing about real text.")
        examples = kind.read(data, settings) if data else kind.generate(settings)
        if valid:
            held_out = kind.read(valid, settings)
        else:
            examples, held_out = _default_split(examples, saved, settings.revision)
        if len(held_out) < processes.size:
            raise ValueError(f"{len(held_out)} validation examples are too few for {processes.size} processes")
        digest = _digest(examples, held_out)
        if saved and saved.progress.data != digest:
            raise ValueError(f"{folder} was trained on other examples: resume with the same --data and --valid")
        if device.type == "cpu":
            _check_memory(kind, settings, examples[0])
        torch.manual_seed(settings.seed)
        recipe = saved.recipe(device) if saved else kind.create(settings, examples, glove)
        if saved and glove and not recipe.has_vectors(glove):
            raise ValueError(f"{folder} was not started with the vectors in {glove}: resume without --glove")
        if resume:
            say(f"Resuming after step {step}." if saved else f"{folder} has no checkpoint yet: starting afresh.")
        encoded = recipe.for_training(examples)
        learner = Learner(recipe, processes)
        size = sum(value.numel() for value in learner.parameters.values())
        say(f"Training {size:,} parameters on {device}: {len(encoded):,} examples, {len(held_out):,} for validation.")
        Run(learner, folder, digest, saved).train(encoded, held_out)


def _resumed_settings(saved: Checkpoint, kind: type, preset: str | None, changes: Mapping[str, Any]) -> Any:
    """Apply the command's preset and flags to a stored run, and refuse any change that resuming does not allow."""
    if saved.kind is not kind:
        raise ValueError(f"{saved.folder} holds a {saved.kind.name} run: choose another --out")
    changes = {"revision": saved.settings.revision, **changes}  # A run keeps its revision, whatever the preset.
    settings = dataclasses.replace(saved.kind.presets[preset] if preset else saved.settings, **changes)
    for name, value in dataclasses.asdict(settings).items():
        if name not in _MAY_CHANGE and value != (before := getattr(saved.settings, name)):
            raise ValueError(f"{saved.folder} was started with {flag(name)} {before}, which cannot change to {value}")
    return settings


def _check_memory(kind: type[Recipe[Any, Any]], settings: Any, example: Any) -> None:
    """Refuse a model that cannot fit. Linux would grant the memory, and later kill the process with no message."""
    with torch.device("meta"):
        model = kind.create(settings, [example], None).model
    needed = 4 * sum(value.nbytes for value in model.parameters())  # weights, gradients and Adam's two moments
    if needed > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise ValueError(f"out of memory: this model needs {needed / 2**30:,.0f} GiB to train, so lower --hidden-size")


def _default_split(examples: list[Any], saved: Checkpoint | None, revision: int = REVISION) -> split.Split:
    """Hold out about a tenth of the examples. A stored run gets the split that it started with."""
    if revision > 1:
        return split.without_repeats(examples)
    grouped = split.by_group(examples)
    if saved and grouped != examples and _digest(*split.last_tenth(examples)) == saved.progress.data:
        return split.last_tenth(examples)  # Release 0.1.0 did not sort.
    return split.last_tenth(grouped)


def _digest(*splits: Sequence[Any]) -> str:
    """Hash the examples, so that resuming with other data can be refused.

    Stored runs resume only while this hash stays the same, so it omits the fields after `group`, which came later.
    """
    digest = hashlib.sha256()
    for examples in splits:
        digest.update(b"%d" % len(examples))
        for example in examples:
            digest.update(ascii(example[: example._fields.index("group") + 1]).encode())
    return digest.hexdigest()
