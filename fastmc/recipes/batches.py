"""Batches of examples of like length, padded with zeros."""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Ids = NDArray[np.int32]
_POOL = 32  # batches sorted together: more would pad less, but shuffle less


class Encoded(NamedTuple):
    arrays: tuple[Ids, ...]
    length: int  # what batches are grouped by
    weight: float = 1  # the terms that it adds to the loss


def ids(values: Any) -> Ids:
    return np.asarray(values, np.int32)


def table(rows: Sequence[Sequence[int]]) -> Ids:
    """Ragged rows as one array."""
    width = max([1, *map(len, rows)])
    return ids([[*row, *[0] * (width - len(row))] for row in rows or [[]]])


def collate(examples: Sequence[Encoded], device: torch.device) -> list[Tensor]:
    tensors = []
    for arrays in zip(*(example.arrays for example in examples), strict=True):
        shape = [max(1, *sizes) for sizes in zip(*(array.shape for array in arrays), strict=True)]
        padded = np.zeros((len(arrays), *shape), np.int64)
        for row, array in zip(padded, arrays, strict=True):
            row[tuple(map(slice, array.shape))] = array
        tensors.append(torch.from_numpy(padded).to(device))
    return tensors


def in_length_order(examples: Sequence[Encoded], size: int, indices: Sequence[int] | None = None) -> list[list[int]]:
    order = sorted(range(len(examples)) if indices is None else indices, key=lambda index: examples[index].length)
    return [order[start : start + size] for start in range(0, len(order), size)]


def shuffled(examples: Sequence[Encoded], size: int, rng: random.Random) -> list[list[int]]:
    order = rng.sample(range(len(examples)), len(examples))
    pools = (order[start : start + _POOL * size] for start in range(0, len(order), _POOL * size))
    batches = [batch for pool in pools for batch in in_length_order(examples, size, pool)]
    rng.shuffle(batches)
    return batches
