"""The sizes and strides with which results are allocated."""

from collections.abc import Sequence

from torch import Tensor

Layout = tuple[tuple[int, ...], tuple[int, ...]]  # sizes and strides


def contiguous(shape: Sequence[int]) -> Layout:
    strides, stride = [], 1
    for size in shape[::-1]:
        strides.append(stride)
        stride = stride * size
    return tuple(shape), tuple(strides[::-1])


def transposed(shape: Sequence[int]) -> Layout:
    """Return the layout of a [B,T,D] tensor that is time-major in memory."""
    batch, _, width = shape
    return tuple(shape), (width, batch * width, 1)


def layout_like(like: Tensor, shape: Sequence[int]) -> Layout:
    """Return a dense layout for `shape`, with its two dimensions before the last in the same memory order as in `like`.

    Those two are swapped in memory for a time-major [B,T,D] tensor, and for a [B,heads,L,d] view of [B,L,heads,d]. A
    result with the same order can be transposed back without a copy. Any other `like` gives a contiguous layout.
    """
    strides = like.stride()
    if len(shape) >= 3 and shape[-3] > 1 and shape[-2] > 1 and 0 < strides[-3] < strides[-2]:
        *outer, first, second, width = shape
        inner = (width, first * width, 1)
        return tuple(shape), (first * second * width, *inner) if outer else inner
    return contiguous(shape)
