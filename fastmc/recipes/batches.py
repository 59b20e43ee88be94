"""Grouping examples of similar length into batches, and padding them with zeros."""

import math
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Ids = NDArray[np.int32]
Rows = tuple[Ids, ...]  # Sentences or turns stay separate arrays, so that the examples of one story can share them.
_POOL = 32  # This many training batches are sorted by length together. More would pad less, but shuffle less.


class Encoded(NamedTuple):
    """One example as ids."""

    arrays: tuple[Any, ...]  # Each is Ids or Rows, and becomes one tensor. The first two count as the tokens.
    length: int  # Examples are sorted into batches by this.
    weight: float = 1  # A batch's summed loss is divided by the sum of its examples' weights.


def ids(values: Any) -> Ids:
    return np.asarray(values, np.int32)


def padded(rows: Sequence[Ids]) -> Ids:
    """Stack rows of different lengths into one array, with at least one column."""
    return _split_and_pad(np.concatenate(rows), [*map(len, rows)])


def _split_and_pad(values: Ids, lengths: list[int]) -> Ids:
    """Split `values` into consecutive runs of these lengths, and stack them, padded to the longest."""
    kept = np.arange(max(1, *lengths)) < np.array(lengths)[:, None]
    result = np.zeros(kept.shape + values.shape[1:], values.dtype)
    result[kept] = values
    return result


def _shape(array: Ids | Rows) -> tuple[int, ...]:
    return (len(array), max(map(len, array))) if isinstance(array, tuple) else array.shape


def collate(examples: Sequence[Encoded], device: torch.device) -> list[Tensor]:
    """Stack each of the examples' arrays into one padded int64 tensor."""
    tensors = []
    for arrays in zip(*(example.arrays for example in examples), strict=True):
        if isinstance(arrays[0], tuple):
            batch = _split_and_pad(padded([row for rows in arrays for row in rows]), [*map(len, arrays)])
        else:
            shape = [max(1, *sizes) for sizes in zip(*(array.shape for array in arrays), strict=True)]
            batch = np.zeros((len(arrays), *shape), np.int32)
            for row, array in zip(batch, arrays, strict=True):
                row[tuple(map(slice, array.shape))] = array
        tensors.append(torch.from_numpy(batch).to(device, torch.int64))
    return tensors


def by_tokens(examples: Sequence[Encoded], size: int, tokens: int) -> list[list[int]]:
    """Group indices into inference batches of at most `size` examples and `tokens` tokens, padding included.

    An example with more tokens than that gets a batch to itself.
    """
    batches: list[list[int]] = [[]]
    shapes: list[tuple[int, ...]] = []  # what the current batch pads each example's two texts to
    for index in _by_length(examples, range(len(examples))):
        example_shapes = [_shape(array) for array in examples[index].arrays[:2]]
        shapes = [tuple(map(max, new, old)) for new, old in zip(example_shapes, shapes or example_shapes, strict=True)]
        if len(batches[-1]) >= min(size, tokens // sum(map(math.prod, shapes))):
            batches.append([])
            shapes = example_shapes
        batches[-1].append(index)
    return [batch for batch in batches if batch]


def _by_length(examples: Sequence[Encoded], indices: Sequence[int]) -> list[int]:
    return sorted(indices, key=lambda index: examples[index].length)


def shuffled(examples: Sequence[Encoded], size: int, rng: random.Random) -> list[list[int]]:
    """Group indices into one epoch's training batches. Resuming a stored run depends on this exact order."""
    order = rng.sample(range(len(examples)), len(examples))
    pools = (_by_length(examples, order[start : start + _POOL * size]) for start in range(0, len(order), _POOL * size))
    batches = [pool[start : start + size] for pool in pools for start in range(0, len(pool), size)]
    rng.shuffle(batches)
    return batches
