"""Fused attention and recurrent kernels for PyTorch."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from fastmc import models, nn, ops
from fastmc.adapters import patch, unpatch
from fastmc.backends import use_backend
from fastmc.ops import bi_attention, gated_gru, masked_attention, trilinear_similarity, varlen_attn

if TYPE_CHECKING:
    import torch

    from fastmc.recipes.predictor import Predictor

__version__ = "0.2.0"

__all__ = [
    "bi_attention",
    "gated_gru",
    "load",
    "masked_attention",
    "models",
    "nn",
    "ops",
    "patch",
    "trilinear_similarity",
    "unpatch",
    "use_backend",
    "varlen_attn",
]


def load(folder: str | os.PathLike[str], *, device: "torch.device | str | None" = None) -> "Predictor":
    """The run that `fastmc train` wrote in `folder`, by default on a GPU if there is one.

    >>> fastmc.load("runs/dmn").predict("Mary went to the garden.", "Where is Mary?")["answer"]
    'garden'
    """
    from fastmc.recipes.predictor import Predictor  # Programs that only use the kernels never import the recipes.

    return Predictor(Path(folder), device)
