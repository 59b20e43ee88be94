"""Each model's recipe, under the name that the command line and the checkpoints use."""

from typing import Any

from fastmc.recipes.bidaf import BiDAFRecipe
from fastmc.recipes.dmn import DMNRecipe
from fastmc.recipes.recipe import Recipe
from fastmc.recipes.recosa import ReCoSaRecipe

RECIPES: dict[str, type[Recipe[Any, Any]]] = {"bidaf": BiDAFRecipe, "dmn": DMNRecipe, "recosa": ReCoSaRecipe}
