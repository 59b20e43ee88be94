"""Checks of the sizes and token ids that models take."""

import torch
from torch import Tensor

from fastmc.runtime.arguments import check_positive


def check_sizes(model: str, **sizes: int) -> None:
    for name, size in sizes.items():
        check_positive(model, name, size)


def check_ids(model: str, **arguments: tuple[Tensor | None, str]) -> None:
    """Check each argument, given as a tensor and its layout, such as "[B,words]". All must have one batch size."""
    batch = None
    for name, (ids, layout) in arguments.items():
        if not isinstance(ids, Tensor) or ids.dtype not in (torch.int64, torch.int32):
            found = f"has dtype {ids.dtype}" if isinstance(ids, Tensor) else f"is a {type(ids).__name__}"
            raise TypeError(f"{model}: {name} {found}, but must be a tensor of int64 or int32 ids")
        if ids.dim() != layout.count(",") + 1 or 0 in ids.shape[1:]:
            raise ValueError(f"{model}: {name} has shape {tuple(ids.shape)}, but must be {layout}, at least 1 long")
        batch = ids.shape[0] if batch is None else batch
        if ids.shape[0] != batch:
            raise ValueError(f"{model}: {name} has a batch of {ids.shape[0]}, but {next(iter(arguments))} has {batch}")
