"""The models train through our GPU kernels, after the kernels' trials, with the losses that they have on a CPU."""

import copy
import dataclasses

import pytest
import torch

from fastmc.recipes.batches import collate
from fastmc.recipes.catalog import RECIPES
from tests.card import device
from tests.card.inside.conftest import our_warnings

MODELS = [  # the recipe, attributes to set on its model, and the op that it runs besides `recurrent`
    ("bidaf", {}, "bi_attention"),
    ("dmn", {}, "episodic_memory"),
    ("recosa", {"skip_padding": True}, "varlen_attn"),
    ("recosa", {"skip_padding": False}, "masked_attention"),
]


def losses(recipe, model, examples, on):
    model, batch = copy.deepcopy(model).to(on), collate(recipe.for_training(examples), torch.device(on))
    optimizer, found = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(3):
        optimizer.zero_grad()
        (loss := recipe.loss(model, batch)).backward()
        optimizer.step()
        found.append(loss.item())
    return found


@pytest.mark.parametrize(("name", "changes", "main_op"), MODELS, ids=[f"{name}-{op}" for name, _, op in MODELS])
def test_training(name, changes, main_op, clock):
    kind = RECIPES[name]
    settings = dataclasses.replace(kind.presets["small"], hidden_size=16, dropout=0.0)
    examples = kind.generate(settings)[:2]
    recipe = kind.create(settings, examples, None)
    vars(recipe.model).update(changes)
    expected = losses(recipe, recipe.model, examples, "cpu")
    torch.use_deterministic_algorithms(True)  # Kernels that are right then serve without being timed.
    try:
        with device.watching("random") as log, our_warnings() as messages:
            got = losses(recipe, recipe.model, examples, "cuda")
    finally:
        torch.use_deterministic_algorithms(False)
    assert (log.faults, messages) == ([], [])
    assert {op for op, direction in clock.passes if direction == "backward"} == {"recurrent", main_op}
    # Only plain attention, which has no mask, is left to torch in this mode.
    assert not [kernel for kernel in log.torch if kernel == "cuDNN" or kernel.endswith(" masked")]
    assert got == pytest.approx(expected, rel=1e-5)
    assert got[-1] < got[0]
