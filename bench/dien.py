"""A whole DIEN training step from each of two packages, as shipped and after `fastmc.patch`.

Both are the full model: a GRU, an AUGRU and the auxiliary loss on negative samples, trained with Adam.
The data is random. History lengths are uniform from 1 to the maximum, and items and categories have
embeddings 18 wide.
"""

import copy
import itertools
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fastmc

PACKAGES = ("deepctr-torch", "torch-rechub")
WIDTH = 18
VOCABULARIES = {"user": 10_000, "item": 50_000, "category": 1_000}
HISTORY_FIELDS = ("item", "category")

Batch = dict[str, Tensor]


@dataclass
class Task:
    """A model, with the package's own way to a prediction and a training loss."""

    model: torch.nn.Module
    evaluate: Callable[[Any, Batch], tuple[Tensor, Tensor]]

    def trainer(self, batches: list[Batch]) -> Callable[[], Tensor]:
        """A function that trains on the next batch and returns the loss."""
        optimizer, upcoming = torch.optim.Adam(self.model.parameters()), itertools.cycle(batches)

        def step() -> Tensor:
            optimizer.zero_grad()
            _, loss = self.evaluate(self.model, next(upcoming))
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step


def random_batch(size: int, steps: int, device: str) -> Batch:
    """Ids start at 1, and histories are padded with 0 at their end."""
    lengths = torch.randint(1, steps + 1, (size,))
    batch = {name: torch.randint(1, count, (size,)) for name, count in VOCABULARIES.items()}
    for name, field in _histories("hist_", "neg_hist_"):
        batch[name] = torch.randint(1, VOCABULARIES[field], (size, steps)) * (torch.arange(steps) < lengths[:, None])
    batch |= {"length": lengths, "label": torch.randint(2, (size,)).float()}
    return {name: x.to(device) for name, x in batch.items()}


def _histories(*prefixes: str) -> Iterator[tuple[str, str]]:
    return ((prefix + field, field) for prefix in prefixes for field in HISTORY_FIELDS)


def import_deepctr() -> Any:
    """The package, without the online version check that importing it would start."""
    offline = types.ModuleType("deepctr_torch.utils")
    vars(offline)["check_version"] = lambda version: None
    sys.modules.setdefault(offline.__name__, offline)
    import deepctr_torch

    return deepctr_torch


def deepctr_task(steps: int, device: str, gru_type: str = "AUGRU", **options: Any) -> Task:
    package = import_deepctr()
    sparse, sequence = package.inputs.SparseFeat, package.inputs.VarLenSparseFeat
    columns = [sparse(name, count, WIDTH) for name, count in VOCABULARIES.items()]
    for name, field in _histories("hist_", "neg_hist_"):
        ids = sparse(name, VOCABULARIES[field], WIDTH, embedding_name=field)
        columns.append(sequence(ids, maxlen=steps, length_name="length"))
    model = package.models.DIEN(columns, list(HISTORY_FIELDS), gru_type, use_negsampling=True, device=device, **options)

    def evaluate(model: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        inputs = torch.cat([batch[name].view(len(batch[name]), -1) for name in model.feature_index], 1).float()
        prediction = model(inputs).squeeze(1)
        loss = F.binary_cross_entropy(prediction, batch["label"], reduction="sum")
        return prediction, loss + model.get_regularization_loss() + model.aux_loss

    return Task(model, evaluate)


def rechub_task(device: str) -> Task:
    from torch_rechub.basic.features import SequenceFeature, SparseFeature
    from torch_rechub.models.ranking import DIEN

    def sequences(prefix: str) -> list[Any]:
        return [
            SequenceFeature(name, VOCABULARIES[field], WIDTH, pooling="concat", shared_with=field, padding_idx=0)
            for name, field in _histories(prefix)
        ]

    user = [SparseFeature("user", VOCABULARIES["user"], WIDTH)]
    targets = [SparseFeature(field, VOCABULARIES[field], WIDTH, padding_idx=0) for field in HISTORY_FIELDS]
    model = DIEN(user, sequences("hist_"), sequences("neg_hist_"), targets, {"dims": [256, 128]}).to(device)

    def evaluate(model: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        prediction, auxiliary_loss = model(batch)
        return prediction, F.binary_cross_entropy(prediction, batch["label"]) + auxiliary_loss

    return Task(model, evaluate)


def training_steps(package: str, device: str) -> dict[str, Callable[[], object]]:
    """Steps for "stock" and "fastmc", from the same weights over the same batches of 256 histories of up to 100."""
    if package not in PACKAGES:
        raise ValueError(f"training_steps: package is {package!r}, but must be one of {PACKAGES}")
    torch.manual_seed(0)
    stock = deepctr_task(100, device) if package == "deepctr-torch" else rechub_task(device)
    patched = copy.deepcopy(stock)
    report = fastmc.patch(patched.model)
    if report.left or not report.swapped:
        raise RuntimeError(f"training_steps: {package} was not fully patched\n{report}")
    batches = [random_batch(256, 100, device) for _ in range(8)]
    return {"stock": stock.trainer(batches), "fastmc": patched.trainer(batches)}
