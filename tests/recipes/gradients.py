"""Saves each model's gradients on fixed batches, from one process or under `torchrun`."""

import dataclasses
import sys

import torch
from safetensors.torch import save_file

from fastmc.recipes.catalog import RECIPES
from fastmc.recipes.processes import process_group
from fastmc.recipes.training import Learner

CASES = [("bidaf", {}), ("bidaf", {"head": "cloze"}), ("dmn", {}), ("dmn", {"variant": "dmn", "supervised": True})]


def gradients(processes):
    result = {}
    for case, (name, changes) in enumerate([*CASES, ("recosa", {})]):
        kind = RECIPES[name]
        settings = dataclasses.replace(kind.presets["small"], hidden_size=12, dropout=0.0, **changes)
        examples = kind.generate(settings)[:7]
        torch.manual_seed(0)
        recipe = kind.create(settings, examples, None)
        learner, encoded = Learner(recipe, processes), recipe.for_training(examples)
        for count in (7, 1):  # Two processes split 7 examples unevenly, and with 1 the second gets none.
            result[f"{case}.{count}.loss"] = torch.tensor(learner.backward(encoded[:count]))
            result |= {f"{case}.{count}.{key}": value.grad.clone() for key, value in learner.parameters.items()}
    return result


if __name__ == "__main__":
    with process_group(torch.device("cpu")) as processes:
        save_file(gradients(processes), f"{sys.argv[1]}/{processes.rank}-of-{processes.size}.safetensors")
