"""The training loop that all the models share. In this file, a step is a training step.

The order of the examples and the dropout masks follow from the seed and the step's number, so a resumed run continues
exactly, with no generator state to store.
"""

import math
import random
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from fastmc import private
from fastmc.recipes import checkpoint
from fastmc.recipes.batches import Encoded, collate, shuffled
from fastmc.recipes.checkpoint import Checkpoint, Progress
from fastmc.recipes.console import progress_bar, say
from fastmc.recipes.processes import Processes
from fastmc.recipes.recipe import Recipe, Scores

SAVE_SECONDS = 300  # the time between checkpoints within a long epoch
_WARM_UP = 0.03  # the fraction of all steps over which the linear schedule warms up


class Learner:
    """A model with its optimiser and the moving average of its weights. It takes one training step at a time."""

    def __init__(self, recipe: Recipe[Any, Any], processes: Processes) -> None:
        self.recipe, self.settings, self.processes = recipe, recipe.settings, processes
        model = recipe.model.to(processes.device)
        self.model = DistributedDataParallel(model) if processes.size > 1 else model
        self.parameters = {name: value for name, value in model.named_parameters() if value.requires_grad}
        self.optimizer = torch.optim.AdamW(
            self.parameters.values(), weight_decay=self.settings.weight_decay, fused=True
        )
        self.average = [value.detach().clone() for value in self.parameters.values() if self.settings.averaging]
        # Adam would make its state at the first step. Making it now gives every checkpoint the same tensors.
        for value in self.parameters.values():
            moments = {"exp_avg": torch.zeros_like(value), "exp_avg_sq": torch.zeros_like(value)}
            self.optimizer.state[value] = {"step": value.new_zeros((), dtype=torch.float32), **moments}

    def state(self) -> dict[str, Tensor]:
        """Return the tensors that resuming needs. They are not copies, so copying into them restores a run."""
        state = {f"model.{name}": value.detach() for name, value in self.parameters.items()}
        state |= {f"average.{name}": value for name, value in zip(self.parameters, self.average, strict=False)}
        for name, value in self.parameters.items():
            state |= {f"adam.{key}.{name}": moment for key, moment in self.optimizer.state[value].items()}
        return state

    def backward(self, examples: Sequence[Encoded]) -> float:
        """Compute a batch's mean loss and its gradients. Each process runs the model on its share of the examples."""
        device, rank, size = self.processes
        share = examples[rank::size]
        self.optimizer.zero_grad()
        # A process with no share must still join the all-reduce, so it runs one example with a weight of zero.
        loss = self.recipe.loss(self.model.train(), collate(share or examples[:1], device))
        loss = loss * (bool(share) / sum(example.weight for example in examples))
        (loss * size).backward()  # DistributedDataParallel averages the gradients, but we need their sum.
        return self.processes.total([loss.item()])[0]

    def step(self, examples: Sequence[Encoded], step: int, last_step: int) -> float:
        """Train on one batch, and return its mean loss. `step` counts from 0, and the run has `last_step` steps."""
        settings, parameters = self.settings, list(self.parameters.values())
        seed = random.Random(f"{settings.seed} {step} {self.processes.rank}").getrandbits(63)
        torch.default_generator.manual_seed(seed)  # This is cheaper than `torch.manual_seed`, which seeds every device.
        if self.processes.device.type != "cpu":
            torch.manual_seed(seed)
        loss = self.backward(examples)
        norm = torch.nn.utils.clip_grad_norm_(parameters, settings.clip or math.inf, foreach=True)
        if not math.isfinite(loss + norm.item()):
            raise ValueError(f"training diverged at step {step + 1}: start again with a lower --learning-rate")
        factor = min((step + 1) / (_WARM_UP * last_step), 1 - step / last_step) if settings.schedule == "linear" else 1
        self.optimizer.param_groups[0]["lr"] = settings.learning_rate * factor
        self.optimizer.step()
        if self.average:
            with torch.no_grad():  # The decay starts low, so that the average soon forgets the initial weights.
                private.lerp_each(self.average, parameters, 1 - min(settings.averaging, (1 + step) / (10 + step)))
        return loss

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Swap the moving average, if there is one, into the model for the length of the block."""

        def swap() -> None:
            for value, average in zip(self.parameters.values(), self.average, strict=False):
                previous = average.clone()
                average.copy_(value.detach())
                value.detach().copy_(previous)

        swap()
        try:
            yield
        finally:
            swap()


class Run:
    """The loop over epochs, with validation and checkpoints. Only the first process writes files."""

    def __init__(self, learner: Learner, folder: Path, data: str, saved: Checkpoint | None) -> None:
        self.learner, self.recipe, self.settings, self.folder = learner, learner.recipe, learner.settings, folder
        self.progress, self.files = (saved.progress, saved.files) if saved else (Progress(data), {})
        self.is_first_process = learner.processes.rank == 0
        # Losses from after the checkpoint are dropped, since those steps will be taken again.
        self._losses = checkpoint.read_losses(folder, self.progress.step) if self.is_first_process else {}
        if lost := self.progress.step - len(self._losses):
            say(f"{folder / checkpoint.LOSSES} lacks {lost:,} steps, which stay missing. Training is not affected.")
        if saved:
            state = learner.state()
            for name, value in saved.tensors("state", state).items():
                state[name].copy_(value)
            if self.is_first_process:
                checkpoint.prune(folder, self.files)
        else:
            self._save(weights=self.recipe.model.state_dict())
        self._saved_at = time.monotonic()

    def train(self, examples: Sequence[Encoded], valid: Sequence[Any]) -> None:
        _, rank, size = self.learner.processes
        valid = valid[rank::size]
        encoded = [self.recipe.encode(example) for example in valid]
        while not (reason := self._reason_to_stop()):
            loss = self._epoch(examples)
            with self.learner.averaged():
                totals = self.recipe.totals(valid, encoded)
                summed = self.learner.processes.total(list(totals.values()))
                scores = self.recipe.scores(dict(zip(totals, summed, strict=True)))
                merit = self.recipe.merit
                better = not self.progress.history or merit(scores) > merit(self._best_scores())
                weights = {name: value.clone() for name, value in self.recipe.model.state_dict().items() if better}
            self.progress.history.append({"loss": loss, "valid": scores})
            epoch = len(self.progress.history)
            self.progress.best_epoch = epoch if better else self.progress.best_epoch
            self._save(**({"weights": weights} if better else {}))
            say(f"epoch {epoch}: loss {loss:.4f}; validation {_format_scores(scores)}")
        best = _format_scores(self._best_scores())
        say(f"Stopped: {reason}. {self.folder} keeps epoch {self.progress.best_epoch}: {best}")

    def _epoch(self, examples: Sequence[Encoded]) -> float:
        """Train on the batches that remain in the current epoch, and return the epoch's mean loss."""
        settings, progress, epoch = self.settings, self.progress, len(self.progress.history)
        batches = shuffled(examples, settings.batch_size, random.Random(f"{settings.seed} {epoch}"))
        done = progress.step - epoch * len(batches)
        with progress_bar() as bar:
            task = bar.add_task(f"epoch {epoch + 1}", total=len(batches), completed=done)
            for batch in batches[done:]:
                if time.monotonic() - self._saved_at > SAVE_SECONDS:
                    self._save()
                loss = self.learner.step([examples[i] for i in batch], progress.step, settings.epochs * len(batches))
                progress.step += 1
                self._losses[progress.step] = loss
                bar.update(task, advance=1, description=f"epoch {epoch + 1}, loss {loss:.3f}")
        epoch_losses = [loss for step, loss in self._losses.items() if step > epoch * len(batches)]
        return sum(epoch_losses) / max(1, len(epoch_losses))

    def _best_scores(self) -> Scores:
        return dict(self.progress.history[self.progress.best_epoch - 1]["valid"])

    def _reason_to_stop(self) -> str | None:
        epoch, patience = len(self.progress.history), self.settings.patience
        if epoch and self.recipe.solved(self._best_scores()):
            return "validation reached --stop-at"
        if patience and epoch - self.progress.best_epoch >= patience:
            return f"no better validation in {patience} epochs (--patience)"
        return f"epoch {epoch} was the last (--epochs)" if epoch >= self.settings.epochs else None

    def _save(self, **tensors: dict[str, Tensor]) -> None:
        if self.is_first_process:
            if self._losses:
                checkpoint.write_losses(self.folder, self._losses)
            checkpoint.save(self.folder, self.recipe, self.progress, self.files, state=self.learner.state(), **tensors)
        self._saved_at = time.monotonic()


def _format_scores(scores: Scores) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in scores.items())
