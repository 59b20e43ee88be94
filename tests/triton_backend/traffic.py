"""Counts the bytes that bi-attention's forward kernels load and store, in the interpreter."""

import json
from collections import Counter

import torch

import fastmc
from tests.targets import triton, triton_memory

CONTEXT_LEN, QUERY_LEN, WIDTH = 400, 30, 200
# The shapes of the query and coattention's pools, of the keys in each mode, and of a scalar for each query.
QUERY_SIZED = {(1, QUERY_LEN, WIDTH), (1, WIDTH, 32), (1, 2 * WIDTH, 32), (1, QUERY_LEN)}


def moved_and_unavoidable(mode, training):
    """Bytes for one sample. Programs share query-sized tensors through the cache, so a launch loads each only once."""
    shapes = (1, CONTEXT_LEN, WIDTH), (1, QUERY_LEN, WIDTH), (3 * WIDTH,)
    inputs = [torch.randn(shape, dtype=torch.bfloat16, requires_grad=training) for shape in shapes]
    masks = [torch.ones(1, length, dtype=torch.bool) for length in (CONTEXT_LEN, QUERY_LEN)]
    triton_memory.traffic.clear()
    with fastmc.use_backend("triton"):
        output = fastmc.bi_attention(*inputs, *masks, mode=mode)
    moved = Counter()
    for launch in triton_memory.traffic:
        for (storage, action), count in launch.items():
            shared = action == "loaded" and storage.shape in QUERY_SIZED
            moved[action] += min(count, storage.end - storage.start) if shared else count
    assert moved["stored"] >= output.nbytes
    return moved.total(), sum(x.nbytes for x in (*inputs, *masks, output))


if __name__ == "__main__":
    triton.targets()
    kinds = [(mode, training) for mode in ("max", "coattention") for training in (False, True)]
    print(json.dumps([[*kind, *moved_and_unavoidable(*kind)] for kind in kinds]))
