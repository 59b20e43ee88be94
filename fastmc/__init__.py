"""Fused attention and recurrent kernels for PyTorch.

- `patch` speeds up an existing model in place, and `unpatch` undoes that.
- `freeze` makes a copy for serving on a CPU, with its weights packed once, in float32, 16 bits or int8.
- `scan` runs a recurrent cell of your own over time, fused.
- The ops are `masked_attention`, `varlen_attn`, `bi_attention`, `trilinear_similarity` and `gated_gru`. Each call picks
  its own backend, unless `use_backend` forces one.
- `fastmc.nn` has modules built on the ops, including replacements for torch's GRU, LSTM and MultiheadAttention.
- `fastmc.models` has three complete models, and `load` opens a run that `fastmc train` wrote.

In shapes, `B` is the batch size. `T`, `J`, `L` and `S` are sequence lengths. `D`, `E`, `H`, `I`, `d` and `dv` are
widths, that is, sizes of the feature dimension. A position is *kept* if no padding mask removes it.
"""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from fastmc import models, nn, ops
from fastmc.adapters import freeze, patch, unpatch
from fastmc.ops import bi_attention, gated_gru, masked_attention, scan, trilinear_similarity, varlen_attn
from fastmc.runtime.choosing import use_backend

if TYPE_CHECKING:
    import torch

    from fastmc.recipes.predictor import Predictor

__version__ = "0.3.0"

__all__ = [
    "bi_attention",
    "freeze",
    "gated_gru",
    "load",
    "masked_attention",
    "models",
    "nn",
    "ops",
    "patch",
    "scan",
    "trilinear_similarity",
    "unpatch",
    "use_backend",
    "varlen_attn",
]


def load(
    folder: str | os.PathLike[str], *, device: "torch.device | str | None" = None, weights: str | None = None
) -> "Predictor":
    """Load a run that `fastmc train` wrote, to make predictions from text.

    The run may still be training. Nothing is unpickled.

    Args:
        folder: The run's folder, as given to `fastmc train --out`.
        device: Where to run the model. The default is a GPU if there is one, and otherwise the CPU.
        weights: A format of `freeze`, such as `"int8"`, to run a frozen model on the CPU.

    Returns:
        A `Predictor` that holds the weights of the run's best validation.

    Raises:
        ValueError: If the folder holds no valid checkpoint, or the device cannot be used.

    Example:
        After `fastmc train dmn --out runs/dmn`:

        >>> import fastmc
        >>> run = fastmc.load("runs/dmn", device="cpu")  # doctest: +SKIP
        >>> run.predict("Mary went to the garden.", "Where is Mary?")["answer"]  # doctest: +SKIP
        'garden'
    """
    from fastmc.recipes.predictor import Predictor  # Programs that only use the kernels never import the recipes.

    return Predictor(Path(folder), device, weights)
