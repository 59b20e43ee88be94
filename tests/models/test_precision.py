import dataclasses

import pytest
import torch

from fastmc.recipes.batches import collate
from fastmc.recipes.catalog import RECIPES


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("bidaf", {}),
        ("bidaf", {"c2q": False}),
        ("dmn", {}),
        ("dmn", {"variant": "dmn", "supervised": True}),
        ("recosa", {}),
    ],
    ids=str,
)
def test_autocast_gives_nearly_the_float32_loss_and_finite_gradients(name, changes):
    kind = RECIPES[name]
    settings = dataclasses.replace(kind.presets["small"], hidden_size=12, **changes)
    examples = kind.generate(settings)[:8]
    recipe = kind.create(settings, examples, None)
    model, batch = recipe.model.eval(), collate(recipe.for_training(examples), recipe.device)
    with torch.autocast("cpu", torch.bfloat16):
        loss = recipe.loss(model, batch)
    loss.backward()
    torch.testing.assert_close(loss.float(), recipe.loss(model, batch), rtol=0.02, atol=0)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
