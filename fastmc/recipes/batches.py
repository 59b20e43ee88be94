"""Batches of examples of like length, padded with zeros."""

import math
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Ids = NDArray[np.int32]
Rows = tuple[Ids, ...]  # sentences or turns, which examples share until a batch pads them
_POOL = 32  # batches sorted together: more would pad less, but shuffle less


class Encoded(NamedTuple):
    arrays: tuple[Any, ...]  # Ids or Rows; the first two are the texts that the model reads
    length: int  # what batches are grouped by
    weight: float = 1  # the terms that it adds to the loss


def ids(values: Any) -> Ids:
    return np.asarray(values, np.int32)


def padded(rows: Sequence[Ids]) -> Ids:
    """Ragged rows as one array, at least 1 wide."""
    return _divided(np.concatenate(rows), [*map(len, rows)])


def _divided(values: Ids, lengths: list[int]) -> Ids:
    """Consecutive runs of `values`, each padded to the longest."""
    real = np.arange(max(1, *lengths)) < np.array(lengths)[:, None]
    result = np.zeros(real.shape + values.shape[1:], values.dtype)
    result[real] = values
    return result


def _shape(array: Ids | Rows) -> tuple[int, ...]:
    return (len(array), max(map(len, array))) if isinstance(array, tuple) else array.shape


def collate(examples: Sequence[Encoded], device: torch.device) -> list[Tensor]:
    tensors = []
    for arrays in zip(*(example.arrays for example in examples), strict=True):
        if isinstance(arrays[0], tuple):
            batch = _divided(padded([row for rows in arrays for row in rows]), [*map(len, arrays)])
        else:
            shape = [max(1, *sizes) for sizes in zip(*(array.shape for array in arrays), strict=True)]
            batch = np.zeros((len(arrays), *shape), np.int32)
            for row, array in zip(batch, arrays, strict=True):
                row[tuple(map(slice, array.shape))] = array
        tensors.append(torch.from_numpy(batch).to(device, torch.int64))
    return tensors


def by_tokens(examples: Sequence[Encoded], size: int, tokens: int) -> list[list[int]]:
    """Batches of up to `size` examples and `tokens` tokens, padding included. A longer example is alone."""
    batches: list[list[int]] = [[]]
    shapes: list[tuple[int, ...]] = []
    for index in _by_length(examples, range(len(examples))):
        own = [_shape(array) for array in examples[index].arrays[:2]]
        shapes = [tuple(map(max, new, old)) for new, old in zip(own, shapes or own, strict=True)]
        if len(batches[-1]) >= min(size, tokens // sum(map(math.prod, shapes))):
            batches.append([])
            shapes = own
        batches[-1].append(index)
    return [batch for batch in batches if batch]


def _by_length(examples: Sequence[Encoded], indices: Sequence[int]) -> list[int]:
    return sorted(indices, key=lambda index: examples[index].length)


def shuffled(examples: Sequence[Encoded], size: int, rng: random.Random) -> list[list[int]]:
    order = rng.sample(range(len(examples)), len(examples))
    pools = (_by_length(examples, order[start : start + _POOL * size]) for start in range(0, len(order), _POOL * size))
    batches = [pool[start : start + size] for pool in pools for start in range(0, len(pool), size)]
    rng.shuffle(batches)
    return batches
